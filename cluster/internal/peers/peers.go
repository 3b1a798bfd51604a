// Package peers calls the live hosts of a cluster.
package peers

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
)

const (
	// CallTimeout bounds a question to a host that seems live but may not be.
	CallTimeout = 3 * time.Second
	// FanOut bounds the requests that one listing or check has in flight.
	FanOut = 64
)

// Live returns h and its live peers.
func Live(h *host.Host) []host.Member {
	return slices.DeleteFunc(h.Members(), func(m host.Member) bool {
		return m.ID != h.ID() && (!m.Live || m.Removed)
	})
}

// CallAll calls every live host, and hands on the replies, concurrently.
func CallAll(ctx context.Context, h *host.Host, name string, timeout time.Duration, replied func([]byte)) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	Each(ctx, Live(h), func(ctx context.Context, m host.Member) {
		if reply, err := h.Call(ctx, m.ID, name, nil); err == nil {
			replied(reply)
		}
	})
}

// Each does something brief for all the items at once.
func Each[T any](ctx context.Context, items []T, do func(context.Context, T)) {
	var g errgroup.Group
	g.SetLimit(FanOut)
	for _, item := range items {
		g.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, CallTimeout)
			defer cancel()
			do(ctx, item)
			return nil
		})
	}
	_ = g.Wait() // no part fails
}

// Sleep waits for d, and reports false if ctx ends or h stops first.
func Sleep(ctx context.Context, h *host.Host, d time.Duration) bool {
	return backoff.SleepUnless(ctx, d, h.Done())
}
