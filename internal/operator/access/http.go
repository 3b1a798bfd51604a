package access

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
)

type credentialsKey struct{}

// credentials are what a request came with.
type credentials struct {
	policy *Policy
	token  tokenHash
	from   string
	// refusal is why the request gets no role, whatever its token.
	refusal error
}

// CallerOf returns the caller of a request that passed [Policy.Identify]. It looks at
// the tokens now in force, so that a long stream loses its rights with its token.
func CallerOf(ctx context.Context) Caller {
	c, ok := ctx.Value(credentialsKey{}).(*credentials)
	switch {
	case !ok:
		return Caller{}
	case c.refusal != nil:
		return Caller{policy: c.policy, from: c.from}
	}
	return c.policy.caller(c.token, c.from)
}

// Identify returns the request's context with its caller, for [CallerOf] and [Require].
func (p *Policy) Identify(r *http.Request) context.Context {
	c := &credentials{p, hashToken(tokenOf(r)), r.RemoteAddr, cmp.Or(p.checkBrowser(r), p.checkListener(r))}
	return context.WithValue(r.Context(), credentialsKey{}, c)
}

// Require lets through only callers with at least a role for every key, and no request that
// another site's page made in a browser. It logs refusals, and each use of a route for [Admin].
func Require(role Role, next http.Handler) http.Handler {
	refusals := connecthttp.NewErrorWriter()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller := CallerOf(r.Context())
		denial := caller.Check(role)
		if denial == nil {
			if role == Admin {
				caller.LogAction(r.Method+" "+r.URL.Path, "")
			}
			next.ServeHTTP(w, r)
			return
		}
		var err error = connect.NewError(connect.CodePermissionDenied, denial.Error())
		status := http.StatusForbidden
		if c, ok := r.Context().Value(credentialsKey{}).(*credentials); ok && c.refusal != nil {
			err = c.refusal
		} else if caller.Role() == None {
			err, status = connect.NewError(connect.CodeUnauthenticated, "a valid bearer token is required"), http.StatusUnauthorized
			w.Header().Add("WWW-Authenticate", `Bearer realm="raft-host"`)
			// A browser would hold a script's request up to ask for a password, and the
			// console would take that for a dead host.
			if r.Header.Get("X-Requested-With") == "" {
				w.Header().Add("WWW-Authenticate", `Basic realm="raft-host"`)
			}
		}
		caller.LogRefusal(r.Method+" "+r.URL.Path, err)
		if refusal, ok := errors.AsType[*connect.Error](err); ok && strings.HasPrefix(r.Header.Get("Accept"), "text/html") {
			http.Error(w, pageText(refusal.Message(), status), status)
			return
		}
		_ = refusals.Write(w, r, err) // the caller has gone
	})
}

// pageText is a refusal for a person who opened a page.
func pageText(message string, status int) string {
	if status == http.StatusUnauthorized {
		return "This page needs a valid token. Reload it, and give the token as the password, with any user name."
	}
	return "The host has refused: " + message + "."
}

// checkListener stands in for [Policy.Listen] on a listener that the application opened itself.
func (p *Policy) checkListener(r *http.Request) error {
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if ok && !local.IP.IsLoopback() && p.tokens == nil && !p.cfg.Insecure {
		return connect.NewError(connect.CodePermissionDenied, "requests from other machines are refused: set TokensFile or Insecure in admin.Access")
	}
	return nil
}

// tokenOf also takes the token as a Basic password, which a browser can ask for.
func tokenOf(r *http.Request) string {
	if _, password, ok := r.BasicAuth(); ok {
		return password
	}
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(token)
	}
	return ""
}

func (p *Policy) checkBrowser(r *http.Request) error {
	// Origin matters with tokens too: a browser repeats a Basic password by itself.
	if origin := r.Header.Get("Origin"); origin != "" {
		if u, err := url.Parse(origin); err != nil || !strings.EqualFold(u.Host, r.Host) {
			return connect.Errorf(connect.CodePermissionDenied, "requests from pages of %q are refused", origin)
		}
	}
	// A page's own request without Origin is a GET for an image or a script.
	// Following a link is harmless, since the page cannot read the answer.
	if site := r.Header.Get("Sec-Fetch-Site"); (site == "cross-site" || site == "same-site") && r.Header.Get("Sec-Fetch-Dest") != "document" {
		return connect.NewError(connect.CodePermissionDenied, "requests from other sites' pages are refused")
	}
	// A page whose DNS name was pointed at this address is its own origin, so
	// only the name gives it away.
	if name := (&url.URL{Host: r.Host}).Hostname(); p.tokens == nil && !p.knownName(name) {
		return connect.Errorf(connect.CodePermissionDenied, "this host is not known as %q: use its address, or start it with --api-names, which is HostNames in admin.Access", name)
	}
	return nil
}

func (p *Policy) knownName(name string) bool {
	if _, err := netip.ParseAddr(name); err == nil {
		return true
	}
	same := func(known string) bool {
		return strings.EqualFold(strings.TrimSuffix(name, "."), strings.TrimSuffix(known, "."))
	}
	return same("localhost") || slices.ContainsFunc(p.cfg.HostNames, same)
}
