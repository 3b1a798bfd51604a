// Package rights decides which of the store's keys a caller may use, for both of the
// daemon's servers. It writes each refusal to the audit log.
package rights

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/kv/ops"
)

// Role returns an error unless the caller has a role for some keys. The keys must still be checked.
func Role(c admin.Caller, action string, role admin.Role) error {
	if c.RoleInPrefixes() >= role {
		return nil
	}
	return refuse(c, action, c.Check(role))
}

// AllKeys returns an error unless the caller has a role for every key.
func AllKeys(c admin.Caller, action string, role admin.Role) error {
	if err := c.Check(role); err != nil {
		return refuse(c, action, err)
	}
	return nil
}

// Key returns an error unless the caller has a role for a key, and so for all that begin with it.
func Key(c admin.Caller, action string, role admin.Role, key []byte) error {
	if c.Allows(role, key) {
		return nil
	} else if err := Role(c, action, role); err != nil {
		return err
	}
	return refuse(c, action, fmt.Errorf("the token is limited to the keys that begin with one of %.64q", c.Prefixes()))
}

// Txn returns an error unless the caller may use every key that a transaction names. A guard
// counts, since its outcome tells of its key, and so does the source of a copy.
func Txn(c admin.Caller, txn *ops.Txn) error {
	const action = "transaction"
	role := admin.Read
	if txn.Writes() || txn.Consistency == ops.InTurn || txn.Turn != 0 { // a turn holds up writers
		role = admin.Write
	}
	if c.Allows(role, nil) {
		return nil
	}
	err := Role(c, action, role)
	for i := 0; i < len(txn.Guards) && err == nil; i++ {
		err = Key(c, action, role, txn.Guards[i].Key)
	}
	for i := 0; i < len(txn.Ops) && err == nil; i++ {
		o := &txn.Ops[i]
		if err = Key(c, action, role, o.Key); err == nil && o.Kind == ops.Copy {
			err = Key(c, action, role, o.Value)
		}
	}
	return err
}

// Range returns an error unless a range lies within one of the caller's prefixes, by its own
// prefix or by its bounds. A wider range is not narrowed, since the caller would take part of
// the answer for the whole.
func Range(c admin.Caller, action string, role admin.Role, r ops.Range) error {
	if c.Allows(role, r.From) && slices.ContainsFunc(c.Prefixes(), func(p string) bool { return boundedBy(r, []byte(p)) }) {
		return nil
	}
	return Key(c, action, role, r.Prefix)
}

// boundedBy reports whether every key between a range's bounds begins with prefix.
func boundedBy(r ops.Range, prefix []byte) bool {
	if !bytes.HasPrefix(r.From, prefix) {
		return false
	}
	for i, b := range slices.Backward(prefix) {
		if b != 0xff {
			firstAfter := append(slices.Clone(prefix[:i]), b+1)
			return len(r.End) > 0 && bytes.Compare(r.End, firstAfter) <= 0
		}
	}
	return true // no key comes after those with this prefix
}

func refuse(c admin.Caller, action string, reason error) error {
	c.LogRefusal(action, reason)
	return fmt.Errorf("%w: %w", apiconv.ErrDenied, reason)
}
