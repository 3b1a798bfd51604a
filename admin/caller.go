package admin

import (
	"context"

	"github.com/rafthost/raft-host/internal/operator/access"
)

// A Caller is what a client's token allowed at one moment. It is for routes that honour
// key prefixes, and for other protocols. The zero value is allowed nothing.
type Caller struct{ c access.Caller }

// CallerOf returns a request's caller, given the request's context. It looks at the tokens
// now in force, so a long stream should ask again before it sends more.
func CallerOf(ctx context.Context) Caller { return Caller{access.CallerOf(ctx)} }

// Caller is [CallerOf] for another protocol. From is the client's address, for the audit log.
func (s *Server) Caller(token, from string) Caller { return Caller{s.policy.Caller(token, from)} }

// Known reports whether the caller is let in at all, if only to monitor.
func (c Caller) Known() bool { return c.c.Role() != access.None }

// Name returns the name of the caller's token, as the audit log gives it.
func (c Caller) Name() string { return c.c.Name() }

// Allows reports whether the caller has a role for a key, and so for every key that begins
// with it. An empty key thus asks about all keys.
func (c Caller) Allows(role Role, key []byte) bool { return c.c.Allows(role.access(), key) }

// Check returns an error that says why, unless the caller has a role for every key.
func (c Caller) Check(role Role) error { return c.c.Check(role.access()) }

// RoleInPrefixes returns the caller's role for the keys that it may use at all. Unless
// [Caller.Prefixes] is nil, that is not enough to let a request through.
func (c Caller) RoleInPrefixes() Role { return fromAccess[c.c.RoleInPrefixes()] }

// Prefixes returns the prefixes to which the caller is limited, in order, or nil if there
// is no such limit. None begins with another.
func (c Caller) Prefixes() []string { return c.c.Prefixes() }

// ClientID returns what to use in a shard.RequestID in place of a Client that the caller chose.
// A shard answers a repeated ID with the first result, so each token with prefixes gets IDs of
// its own. For other tokens it is the same number.
func (c Caller) ClientID(chosen uint64) uint64 { return c.c.ClientID(chosen) }

// LogAction writes an administrative action to the audit log, with a description of the
// request that may be empty. Call it before the action.
func (c Caller) LogAction(action, request string) { c.c.LogAction(action, request) }

// LogRefusal writes a refused request to the audit log, at a bounded rate, and counts it.
func (c Caller) LogRefusal(action string, reason error) { c.c.LogRefusal(action, reason) }
