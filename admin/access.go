package admin

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"

	"github.com/rafthost/raft-host/internal/operator/access"
)

// A Role is what a token allows on data and on the cluster. Each role includes those before it.
type Role uint8

const (
	// None is the role of a caller who may touch no data: one who is not let in, or has a
	// monitor token. [Caller.Known] tells them apart.
	None Role = iota
	// Read is meant for reading the application's data.
	Read
	// Write is meant for changing the application's data.
	Write
	// Admin allows changing the cluster. Without tokens, every caller who is let in has it.
	Admin
)

var (
	toAccess   = [...]access.Role{None: access.None, Read: access.Read, Write: access.Write, Admin: access.Admin}
	fromAccess = [...]Role{access.None: None, access.Monitor: None, access.Read: Read, access.Write: Write, access.Admin: Admin}
)

func (r Role) access() access.Role { return toAccess[min(r, Admin)] }

// String returns the role's name as a token file spells it.
func (r Role) String() string { return r.access().String() }

// Require lets only callers with at least the given role for every key through to next, so it
// refuses a token with prefixes. It also refuses requests that another site's page made in a
// browser. Refusals go to the audit log, and so does each request that needs [Admin].
// With [None] it is [RequireToken].
//
// It must be part of the handler that a [Server] was given: anywhere else, every caller
// has the role None.
func Require(role Role, next http.Handler) http.Handler {
	return access.Require(max(role.access(), access.Monitor), next)
}

// RequireToken is like [Require], but lets through any valid token, even one for monitoring.
// Before next touches a key, it must ask [Caller.Allows].
func RequireToken(next http.Handler) http.Handler { return access.Require(access.Monitor, next) }

// RoleOf returns the role that a request's caller has for every key, given the request's
// context. For a token with prefixes that is None. It looks at the tokens now in force, so
// a long stream that asks again loses its rights with its token.
func RoleOf(ctx context.Context) Role { return fromAccess[access.CallerOf(ctx).Role()] }

// TLS returns a configuration that serves the current certificate, or nil if TLS is off.
func (s *Server) TLS() *tls.Config { return s.policy.TLS() }

// ListenTCP opens a plain listener for another protocol. Like [Listen], it refuses an
// address off loopback that [Access] does not allow.
func (s *Server) ListenTCP(addr string) (net.Listener, error) { return s.policy.Listen(addr) }

// Reload reads the files of [Access] again now, and logs what came of it.
func (s *Server) Reload() { s.policy.Reload() }
