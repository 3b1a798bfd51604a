package access

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
)

// A Caller is what a client's token allowed at one moment. The zero value is allowed nothing.
type Caller struct {
	policy *Policy
	grant  *grant // nil without a valid token
	from   string
}

// Caller returns what a token allows now. From is the client's address, for the audit log.
func (p *Policy) Caller(token, from string) Caller { return p.caller(hashToken(token), from) }

func (p *Policy) caller(token tokenHash, from string) Caller {
	if p.tokens == nil {
		return Caller{p, anonymous, from}
	}
	return Caller{p, (*p.tokens.get())[token], from}
}

// Name returns the name of the caller's token, or nothing if it has no valid one.
func (c Caller) Name() string {
	if c.grant == nil {
		return ""
	}
	return c.grant.name
}

// RoleInPrefixes returns the role that the token file gives, which may be limited to prefixes.
func (c Caller) RoleInPrefixes() Role {
	if c.grant == nil {
		return None
	}
	return c.grant.role
}

// Role returns what the caller may do whatever the key. So code that knows nothing of
// prefixes gives a token with prefixes no data.
func (c Caller) Role() Role {
	if c.limited() {
		return Monitor
	}
	return c.RoleInPrefixes()
}

func (c Caller) limited() bool { return c.grant != nil && c.grant.prefixes != nil }

// Prefixes returns the prefixes to which the caller is limited, or nil.
func (c Caller) Prefixes() []string {
	if c.grant == nil {
		return nil
	}
	return slices.Clone(c.grant.prefixes)
}

// Allows reports whether the caller has a role for a key, and so for all that begin with it.
func (c Caller) Allows(role Role, key []byte) bool {
	if c.RoleInPrefixes() < role {
		return false
	}
	return role <= Monitor || !c.limited() || slices.ContainsFunc(c.grant.prefixes, func(p string) bool {
		return len(key) >= len(p) && string(key[:len(p)]) == p
	})
}

// Check returns an error unless the caller has a role for every key.
func (c Caller) Check(role Role) error {
	switch has := c.RoleInPrefixes(); {
	case has < role:
		return fmt.Errorf("this needs a token with the %s role, not %s", role, has)
	case c.Role() < role:
		return fmt.Errorf("this needs a token with the %s role that is not limited to prefixes", role)
	}
	return nil
}

// ClientID returns the ID under which to run the requests of a client that chose its own. A
// shard answers a repeated ID with the first result, so a token with prefixes must not be able
// to choose the ID of another's client.
func (c Caller) ClientID(chosen uint64) uint64 {
	if !c.limited() || chosen == 0 {
		return chosen
	}
	mac := hmac.New(sha256.New, c.grant.hash[:])
	mac.Write(binary.BigEndian.AppendUint64(nil, chosen))
	return max(binary.BigEndian.Uint64(mac.Sum(nil)), 1)
}
