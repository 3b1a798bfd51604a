package redis

import (
	"bytes"
	"context"
	"errors"
	"strings"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/rights"
)

// A reach is which keys a command can touch when its arguments name none.
type reach uint8

const (
	// allKeys commands are refused to a token with prefixes.
	allKeys reach = iota
	// ownKeys commands keep to the caller's prefixes by themselves.
	ownKeys
	// noKeys commands tell nothing of any key, so that a monitor may use them.
	noKeys
)

// reaches must list every command without a [keyLayout]. One that it leaves out has allKeys.
var reaches = map[string]reach{
	"randomkey": allKeys, "dbsize": allKeys, "flushall": allKeys, "flushdb": allKeys,

	"scan": ownKeys, "keys": ownKeys, "multi": ownKeys, "exec": ownKeys, "discard": ownKeys, "unwatch": ownKeys,
	"subscribe": ownKeys, "psubscribe": ownKeys, "unsubscribe": ownKeys, "punsubscribe": ownKeys,

	"ping": noKeys, "echo": noKeys, "time": noKeys, "select": noKeys, "quit": noKeys, "hello": noKeys, "auth": noKeys,
	"readonly": noKeys, "readwrite": noKeys, "info": noKeys, "client": noKeys, "config": noKeys, "cluster": noKeys, "command": noKeys,
}

const (
	errNoAuth    replyError = "NOAUTH Authentication required."
	errWrongPass replyError = "WRONGPASS invalid username-password pair or user is disabled."
)

// permit returns an error unless the connection's token allows a command, whose arity has been checked.
func (c *conn) permit(cmd *command, args [][]byte) error {
	if c.caller.Allows(cmd.role, nil) {
		if cmd.role == admin.Admin && !c.multi.open {
			c.caller.LogAction("redis "+cmd.name, "")
		}
		return nil
	}
	var err error
	switch action := "redis " + cmd.name; {
	case !c.caller.Known():
		c.caller.LogRefusal(action, errNoAuth)
		return errNoAuth
	case cmd.keys.first > 0:
		for i := cmd.keys.first; i < cmd.keys.end(args) && err == nil; i += cmd.keys.step {
			if !c.caller.Allows(cmd.role, args[i]) {
				err = rights.Key(c.caller, action, cmd.role, args[i])
			}
		}
	case reaches[cmd.name] == ownKeys:
		err = rights.Role(c.caller, action, cmd.role)
	case reaches[cmd.name] == allKeys:
		err = rights.AllKeys(c.caller, action, cmd.role)
	}
	return noPermission(cmd.name, err)
}

// noPermission gives a refusal from package rights the code that Redis clients know.
func noPermission(name string, err error) error {
	if !errors.Is(err, apiconv.ErrDenied) {
		return err
	}
	return replyError("NOPERM '" + name + "': " + strings.TrimPrefix(err.Error(), apiconv.ErrDenied.Error()+": "))
}

// list adds to a listing those keys of some slots that the connection may read.
func (c *conn) list(ctx context.Context, l *listing, slots slotRange) error {
	wanted := literalPrefix(l.pattern)
	if c.caller.Allows(admin.Read, wanted) {
		return c.listPrefix(ctx, l, slots, wanted)
	}
	for _, prefix := range c.caller.Prefixes() {
		if bytes.HasPrefix([]byte(prefix), wanted) {
			if err := c.listPrefix(ctx, l, slots, []byte(prefix)); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkToken disconnects a subscriber whose token no longer allows all that it did,
// since the messages that wait for it were chosen by the old rights.
func (s *subscriber) checkToken() {
	now := s.conn.Policy.Caller(s.token, s.conn.from)
	if now == s.caller {
		return
	}
	had := s.caller.Prefixes()
	if had == nil {
		had = []string{""}
	}
	s.caller = now
	for _, prefix := range had {
		if !now.Allows(admin.Read, []byte(prefix)) {
			s.disconnect("NOAUTH the token no longer holds")
			return
		}
	}
}
