package admin

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"

	"github.com/rafthost/raft-host/internal/operator/access"
)

// A Role is what a token allows. Each role includes those before it.
type Role uint8

const (
	// None is the role of a caller who is not let in.
	None = Role(access.None)
	// Read allows status, metrics and the console, and is meant for reading the application's data.
	Read = Role(access.Read)
	// Write is meant for changing the application's data.
	Write = Role(access.Write)
	// Admin allows changing the cluster. Without tokens, every caller who is let in has it.
	Admin = Role(access.Admin)
)

// String returns the role's name as a token file spells it.
func (r Role) String() string { return access.Role(min(r, Admin)).String() }

// Require lets only callers with at least the given role through to next. It also refuses
// requests that another site's page made in a browser. It must be part of the handler
// that a [Server] was given: anywhere else, every caller has the role None.
func Require(role Role, next http.Handler) http.Handler {
	return access.Require(access.Role(min(role, Admin)), next)
}

// RoleOf returns the role of a request's caller, given the request's context. It looks at
// the tokens now in force, so a long stream that asks again loses its rights with its token.
func RoleOf(ctx context.Context) Role { return Role(access.RoleOf(ctx)) }

// Role returns what a token allows now, for an application that also serves another protocol.
func (s *Server) Role(token string) Role { return Role(s.policy.Tokens().Role(token)) }

// TLS returns a configuration that serves the current certificate, or nil if TLS is off.
func (s *Server) TLS() *tls.Config { return s.policy.TLS() }

// ListenTCP opens a plain listener for another protocol. Like [Listen], it refuses an
// address off loopback that [Access] does not allow.
func (s *Server) ListenTCP(addr string) (net.Listener, error) { return s.policy.Listen(addr) }

// Reload reads the files of [Access] again now, and logs what came of it.
func (s *Server) Reload() { s.policy.Reload() }
