package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// A lock is a shard, and whoever leads the shard holds the lock. Its state is the
// latest holder, so that any host can tell who that is.
type holder struct {
	Name  string
	Token uint64
}

const errSuperseded = shard.Rejection("a later holder has the lock")

func (h *holder) Apply(next holder, _ shard.Stamp) (struct{}, error) {
	// A write is forwarded to the present leader, even if its sender was deposed.
	if next.Token < h.Token {
		return struct{}{}, errSuperseded
	}
	*h = next
	return struct{}{}, nil
}

func (h *holder) Query(struct{}) (holder, error) { return *h, nil }

var (
	lockKind = shard.InMemory("lock", &holder{})
	machines = map[string]shard.Factory{lockKind.Name(): lockKind.Open}
)

// acquire waits for the lock. The context ends when the host learns that it has
// lost it, which may be too late: only the token makes using it safe.
func acquire(ctx context.Context, lock host.Shard, name string) (context.Context, holder, error) {
	for {
		held, token, err := lock.Leadership(ctx)
		if err != nil {
			return nil, holder{}, err
		}
		me := holder{name, token}
		_, err = host.Bind(lockKind, lock).Write(held, me)
		if err == nil || (held.Err() == nil && !errors.Is(err, errSuperseded)) {
			return held, me, err
		}
		<-held.Done()
	}
}

// A printer stands for a system outside the cluster, which knows only tokens.
type printer struct {
	mu      sync.Mutex
	highest uint64
	pages   []string
}

var errFenced = errors.New("turned away")

func (p *printer) print(token uint64, page string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if token < p.highest {
		return fmt.Errorf("%w: a higher token has been seen", errFenced)
	}
	p.highest, p.pages = token, append(p.pages, page)
	return nil
}
