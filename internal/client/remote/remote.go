// Package remote reaches a cluster's API: connections, credentials, and
// retries across endpoints. The Go client and the command line share it.
package remote

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"golang.org/x/sync/singleflight"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/client/apiconv"
)

// DefaultEndpoint is where a host serves its API unless told otherwise.
const DefaultEndpoint = "127.0.0.1:7400"

// maxResponseBytes leaves room for the list of 16,384 shards.
const maxResponseBytes = 64 << 20

// A Pool holds the connections to one cluster. It is safe for concurrent use.
type Pool struct {
	endpoints []string
	scheme    string
	token     string
	transport *http.Transport
	preferred atomic.Uint32 // which endpoint to try first
	probes    singleflight.Group
}

// NewPool does not dial. Endpoints are HOST:PORT. With https:// before them, or
// with a TLS configuration, all hosts are reached over TLS.
func NewPool(endpoints []string, token string, tlsConfig *tls.Config) (*Pool, error) {
	p := &Pool{token: token}
	if tlsConfig != nil {
		p.scheme = "https"
	}
	for _, endpoint := range endpoints {
		scheme, addr, err := parseEndpoint(endpoint)
		if err != nil {
			return nil, err
		}
		if scheme != "" && p.scheme != "" && scheme != p.scheme {
			return nil, fmt.Errorf("endpoint %q: plain and TLS connections cannot be mixed", endpoint)
		}
		if scheme != "" {
			p.scheme = scheme
		}
		p.endpoints = append(p.endpoints, addr)
	}
	if len(p.endpoints) == 0 {
		return nil, errors.New("no endpoints")
	}
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("a token must be one word of printable ASCII")
	}
	var protocols http.Protocols
	if p.scheme == "https" {
		protocols.SetHTTP2(true)
	} else {
		p.scheme = "http"
		protocols.SetUnencryptedHTTP2(true)
	}
	p.transport = &http.Transport{
		Protocols:           &protocols,
		DialContext:         (&net.Dialer{Timeout: 3 * time.Second}).DialContext,
		TLSClientConfig:     tlsConfig.Clone(),
		TLSHandshakeTimeout: 5 * time.Second,
		DisableCompression:  true,
		IdleConnTimeout:     time.Minute,
		// Pings find a host that is frozen or cut off, which TCP takes minutes to do.
		HTTP2: &http.HTTP2Config{SendPingTimeout: time.Second, PingTimeout: 3 * time.Second, MaxReadFrameSize: 1 << 20},
	}
	return p, nil
}

func parseEndpoint(endpoint string) (scheme, addr string, err error) {
	addr = strings.TrimSuffix(strings.TrimSpace(endpoint), "/")
	if before, after, ok := strings.Cut(addr, "://"); ok {
		scheme, addr = strings.ToLower(before), after
	}
	if u, err := url.Parse("//" + addr); err == nil && u.Host == addr && (scheme == "" || scheme == "http" || scheme == "https") {
		if port, err := strconv.ParseUint(u.Port(), 10, 16); err == nil && port != 0 {
			return scheme, addr, nil
		}
	}
	return "", "", fmt.Errorf("endpoint %q is not HOST:PORT", endpoint)
}

// Endpoints returns the addresses that the pool was given.
func (p *Pool) Endpoints() []string { return p.endpoints }

// Only returns a pool that has one endpoint, and shares this one's connections.
func (p *Pool) Only(addr string) *Pool {
	return &Pool{endpoints: []string{addr}, scheme: p.scheme, token: p.token, transport: p.transport}
}

// Client returns a client of the host at an API address.
func (p *Pool) Client(addr string) *connect.Client {
	return connect.NewClient(connecthttp.NewTransport(p, p.scheme+"://"+addr,
		connecthttp.WithReadMaxBytes(maxResponseBytes), connecthttp.WithCompressors()))
}

// Do sends a request with the pool's token. It follows no redirect.
func (p *Pool) Do(r *http.Request) (*http.Response, error) {
	if p.token != "" {
		r.Header.Set("Authorization", "Bearer "+p.token)
	}
	res, err := p.transport.RoundTrip(r)
	if err != nil {
		return nil, p.explain(r.Context(), r.URL.Host, err)
	}
	// HTTP/2 does not watch the context while a request's body is still open.
	context.AfterFunc(r.Context(), func() { _ = res.Body.Close() })
	return res, nil
}

// Close drops the connections that carry no call.
func (p *Pool) Close() { p.transport.CloseIdleConnections() }

// FirstAttempt is how long a host is given before another is tried. It doubles
// each time that it runs out, so that a slow call gets through in the end.
const FirstAttempt = 3 * time.Second

// Call runs a call that is safe to repeat on one endpoint after another, until
// it succeeds, fails for good or ctx ends. The first attempt may last as long
// as attemptTimeout.
func Call[T any](ctx context.Context, p *Pool, attemptTimeout time.Duration, call func(context.Context, *connect.Client) (T, error)) (T, error) {
	return retry(ctx, p, attemptTimeout, func(ctx context.Context, addr string) (T, error) { return call(ctx, p.Client(addr)) })
}

// Reach is [Call] for a probe, and returns the endpoint that passed it.
func Reach(ctx context.Context, p *Pool, probe func(context.Context, *connect.Client) error) (addr string, err error) {
	return retry(ctx, p, FirstAttempt, func(ctx context.Context, addr string) (string, error) { return addr, probe(ctx, p.Client(addr)) })
}

func retry[T any](ctx context.Context, p *Pool, attemptTimeout time.Duration, call func(ctx context.Context, addr string) (T, error)) (T, error) {
	var last error
	for attempt := 0; ; attempt++ {
		preferred := p.preferred.Load()
		addr := p.endpoints[int(preferred%uint32(len(p.endpoints)))]
		attemptCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
		result, err := call(attemptCtx, addr)
		if attemptCtx.Err() != nil {
			attemptTimeout *= 2
		}
		cancel()
		if err == nil {
			return result, nil
		}
		failure := apiconv.FromConnect(addr, err)
		// While TLS is being turned on or off, host by host, some endpoints still work.
		if errors.Is(err, apiconv.ErrNeedsTLS) || errors.Is(err, apiconv.ErrLacksTLS) {
			if attempt >= len(p.endpoints)-1 {
				return result, failure
			}
		} else if !failure.Temporary() {
			return result, failure
		}
		if last == nil || ctx.Err() == nil {
			last = failure
		}
		p.preferred.CompareAndSwap(preferred, preferred+1)
		if err := Pause(ctx, attempt/len(p.endpoints)); err != nil {
			return result, TimedOut(fmt.Errorf("%w: %w", err, last), last)
		}
	}
}

// Pause waits before a retry: a few milliseconds at first, and at most a
// quarter of a second.
func Pause(ctx context.Context, attempt int) error {
	backoff.Sleep(ctx, backoff.Jitter(backoff.Delay(attempt, 4*time.Millisecond, 250*time.Millisecond)))
	return ctx.Err()
}
