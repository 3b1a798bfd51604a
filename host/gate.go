package host

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// A gate holds up the writes that are submitted on this host, while another captures the cluster.
type gate struct {
	// opens is nil while the gate is open.
	opens atomic.Pointer[chan struct{}]

	mu      sync.Mutex
	holds   map[uint64]*gateHold
	holding int
}

// A gateHold is remembered for a while after its end, so that a late request cannot begin it again.
type gateHold struct {
	ended bool
	lease *time.Timer
}

// pass is all that a write pays while the gate is open.
func (g *gate) pass(ctx context.Context) {
	if opens := g.opens.Load(); opens != nil {
		select {
		case <-*opens:
		case <-ctx.Done():
		}
	}
}

// set begins, renews or ends a hold. One that is not renewed ends by itself.
func (g *gate) set(token uint64, hold bool, lease time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	h := g.holds[token]
	if h == nil {
		h = &gateHold{ended: !hold}
		h.lease = time.AfterFunc(lease, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.end(h)
			delete(g.holds, token)
		})
		if g.holds == nil {
			g.holds = map[uint64]*gateHold{}
		}
		if g.holds[token] = h; hold {
			g.begin()
		}
	}
	if h.lease.Reset(lease); !hold {
		g.end(h)
	}
}

func (g *gate) begin() {
	if g.holding++; g.holding == 1 {
		g.opens.Store(new(make(chan struct{})))
	}
}

func (g *gate) end(h *gateHold) {
	if h.ended {
		return
	}
	if h.ended, g.holding = true, g.holding-1; g.holding == 0 {
		close(*g.opens.Swap(nil))
	}
}

func (g *gate) open() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, h := range g.holds {
		g.end(h)
	}
}
