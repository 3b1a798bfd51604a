package client

import (
	"context"
	"crypto/tls"
	"errors"
	"time"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
)

var (
	// ErrClosed is returned by a Client that has been closed.
	ErrClosed = errors.New("client closed")
	// ErrDenied means that the token does not allow the request, or that the
	// hosts' certificates are not trusted. It is not retried.
	ErrDenied = apiconv.ErrDenied
)

// Config says how to reach a cluster.
type Config struct {
	// Endpoints are the API addresses of any of the hosts, as HOST:PORT. The
	// client learns of the others. The default is 127.0.0.1:7400.
	Endpoints []string
	// Token is the bearer token, if the hosts ask for one.
	Token string
	// TLS, unless nil, makes all connections use TLS. So does an endpoint that
	// starts with https://.
	TLS *tls.Config
	// Timeout, unless zero, bounds each request beside its context.
	Timeout time.Duration
}

// A Client talks to one cluster, and to the one that is recovered from it if it
// loses its quorum for good. It is safe for concurrent use, and keeps no
// argument after a call returns. A call whose context holds an OpenTelemetry
// span passes it on, so that the hosts' spans join its trace.
type Client struct {
	timeout  time.Duration
	links    *links
	routes   *routes
	router   *router.Router
	sessions sessions
}

// New returns a client. It connects when it is first used.
func New(cfg Config) (*Client, error) {
	if len(cfg.Endpoints) == 0 {
		cfg.Endpoints = []string{remote.DefaultEndpoint}
	}
	pool, err := remote.NewPool(cfg.Endpoints, cfg.Token, cfg.TLS)
	if err != nil {
		return nil, err
	}
	c := &Client{timeout: cfg.Timeout, links: newLinks(pool)}
	c.routes = newRoutes(c.links)
	c.router = c.routes.router
	return c, nil
}

// Close ends the client's connections, and with them the calls in flight.
func (c *Client) Close() error {
	c.links.close()
	return nil
}

// Get returns what a key holds, or [ops.ErrNotFound]. It is linearizable.
func (c *Client) Get(ctx context.Context, key []byte) (ops.Entry, error) {
	return c.get(ctx, key, ops.Linearizable)
}

// GetStale is like Get, but reads one replica as it is and needs no quorum.
func (c *Client) GetStale(ctx context.Context, key []byte) (ops.Entry, error) {
	return c.get(ctx, key, ops.Stale)
}

func (c *Client) get(ctx context.Context, key []byte, consistency ops.Consistency) (ops.Entry, error) {
	r, err := c.one(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Get, Key: key}}, Consistency: consistency})
	if err != nil {
		return ops.Entry{}, err
	}
	if !r.Found {
		return ops.Entry{}, ops.ErrNotFound
	}
	return ops.Entry{Key: key, Value: r.Value, Version: r.Version, Expires: r.Expires}, nil
}

// Put sets a key's value, with no expiry, and returns its new version.
func (c *Client) Put(ctx context.Context, key, value []byte) (version uint64, err error) {
	return c.PutWith(ctx, key, value, PutOptions{})
}

// PutOptions are the conditions and the expiry of a put. When a condition
// fails, the error is an [ops.GuardError].
type PutOptions struct {
	// ExpectVersion, unless nil, is the version that the key must have. An absent
	// key's version is zero, so new(entry.Version) is right whether or not Get
	// found the key.
	ExpectVersion *uint64
	// IfVersion, unless zero, is the version that the key must have.
	//
	// Deprecated: Zero sets no condition, so a put after a Get that found nothing
	// overwrites whatever was written in between. Use ExpectVersion.
	IfVersion uint64
	// IfAbsent requires that the key does not exist.
	IfAbsent bool
	// Expiry is when the key ceases to exist, such as ops.After(time.Minute).
	Expiry ops.Expiry
}

// PutWith is Put with options.
func (c *Client) PutWith(ctx context.Context, key, value []byte, opts PutOptions) (version uint64, err error) {
	txn := ops.Txn{Ops: []ops.Op{{Kind: ops.Put, Key: key, Value: value, Expiry: opts.Expiry}}}
	if opts.ExpectVersion != nil {
		txn.Guards = append(txn.Guards, ops.Guard{Key: key, N: *opts.ExpectVersion})
	}
	if opts.IfVersion != 0 {
		txn.Guards = append(txn.Guards, ops.Guard{Key: key, N: opts.IfVersion})
	}
	if opts.IfAbsent {
		txn.Guards = append(txn.Guards, ops.Guard{Key: key})
	}
	r, err := c.one(ctx, txn)
	return r.Version, err
}

// Delete removes a key, and reports whether it existed.
func (c *Client) Delete(ctx context.Context, key []byte) (found bool, err error) {
	r, err := c.one(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Delete, Key: key}}})
	return r.Found, err
}

// Increment adds n to a key's decimal value, or to zero, and returns the sum.
func (c *Client) Increment(ctx context.Context, key []byte, n int64) (int64, error) {
	r, err := c.one(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Increment, Key: key, N: n}}})
	return r.N, err
}

// Expire sets a key's expiry, or removes it when given the zero Expiry, and
// reports whether the key existed.
func (c *Client) Expire(ctx context.Context, key []byte, expiry ops.Expiry) (found bool, err error) {
	r, err := c.one(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Expire, Key: key, Expiry: expiry}}})
	return r.Found, err
}

func (c *Client) one(ctx context.Context, txn ops.Txn) (ops.Result, error) {
	outcome, err := c.Do(ctx, txn)
	if err != nil {
		return ops.Result{}, err
	}
	return outcome.Results[0], nil
}

func (c *Client) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	if c.timeout == 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, c.timeout)
}
