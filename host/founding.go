package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	createCall = "host/create"

	// callBytes is about how much of a long list goes in one call.
	callBytes = 1 << 20
	// specBytes is about what a spec takes besides its kind and parameters.
	specBytes = 64
	// statusesAtOnce bounds the leaders that one call of Create is asking.
	statusesAtOnce = 256
)

// A founding is the part of Create that makes replicas. A shard is done once a majority of
// its first voters have stored it, or once its leader answers: it may have left them.
type founding struct {
	host   *Host
	roster map[shard.HostID]bool
	// sent is what each host is asked to found.
	sent map[shard.HostID][]codec.NewShard
	// founded are the shards that are sent to all their voters, and awaited the others.
	founded, awaited []codec.NewShard
	// foundAt has one host found what it is sent.
	foundAt func(context.Context, shard.HostID) error
}

func newFounding(h *Host) *founding {
	f := &founding{host: h, roster: h.roster(), sent: make(map[shard.HostID][]codec.NewShard)}
	f.foundAt = f.foundEmptyAt
	return f
}

// found has a shard founded on its voters. One whose first voters have mostly left the
// cluster can only exist already.
func (f *founding) found(s codec.NewShard) {
	if !majority(s.Voters, f.roster) {
		f.await(s)
		return
	}
	f.founded = append(f.founded, s)
	for _, v := range s.Voters {
		if f.roster[v] {
			f.sent[v] = append(f.sent[v], s)
		}
	}
}

// await only waits until the shard is running.
func (f *founding) await(s codec.NewShard) { f.awaited = append(f.awaited, s) }

func (f *founding) run(ctx context.Context) error {
	h := f.host
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	hosts := slices.Collect(maps.Keys(f.sent))
	var asking bool
	var running atomic.Bool
	done, err := h.onHosts(ctx, func() []shard.HostID { return hosts }, f.foundAt, func(done map[shard.HostID]bool) bool {
		short := func(s codec.NewShard) bool { return !majority(s.Voters, done) }
		if running.Load() || !slices.ContainsFunc(f.founded, short) {
			return true
		}
		if !asking && h.heardEnough(hosts)(done) {
			asking = true
			wg.Go(func() {
				err := h.awaitLeaders(ctx, slices.DeleteFunc(slices.Clone(f.founded), func(s codec.NewShard) bool { return !short(s) }))
				if running.Store(err == nil); err != nil {
					cancel(err)
				}
			})
		}
		return false
	})
	if missing := h.nameMissing(hosts, done); err != nil && ctx.Err() != nil && missing != "" {
		err = fmt.Errorf("hosts %s have not answered: %w", missing, err)
	}
	if err == nil {
		err = h.awaitLeaders(ctx, f.awaited)
	}
	if err != nil {
		return mayExist(err)
	}
	return nil
}

func (f *founding) foundEmptyAt(ctx context.Context, at shard.HostID) error {
	for _, request := range encodeSpecs(f.sent[at]) {
		switch refusal, err := f.host.callUntilAnswered(ctx, at, createCall, request); {
		case err != nil:
			return err
		case len(refusal) > 0:
			return refusalOf(string(refusal))
		}
	}
	return nil
}

// refusalOf gives the text of a host's refusal its cause back.
func refusalOf(text string) error {
	for _, cause := range []error{errUnregistered, shard.ErrIDTaken, shard.ErrReplicaFailed} {
		if strings.HasPrefix(text, cause.Error()) {
			return &codec.RemoteError{Text: text, Cause: cause}
		}
	}
	return errors.New(text)
}

func (h *Host) serveCreate(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	specs, err := codec.DecodeSpecs(request)
	return h.serve(ctx, err, func(done func(error)) { h.ids.found(specs, done) })
}

// awaitLeaders waits until each shard has a leader, and refuses one that is plainly not its spec's.
func (h *Host) awaitLeaders(ctx context.Context, specs []codec.NewShard) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(statusesAtOnce)
	for _, s := range specs {
		g.Go(func() error {
			status, err := h.Shard(s.ID).Status(ctx)
			if err != nil {
				return fmt.Errorf("waiting for the leader of a shard that could not be founded: %w", err)
			}
			held := engine.Holding{Spec: codec.NewShard{Kind: status.Kind, Params: s.Params, Imported: s.Imported}}
			// A recovery leaves one voter, in a configuration that keeps its index.
			if m := status.Membership; m.Index == raft.Origin.Index && (len(m.Voters) > 1 || majority(s.Voters, h.roster())) {
				held.Spec.Voters = m.Voters
			}
			return held.Check(s)
		})
	}
	return g.Wait()
}

func majority(hosts []shard.HostID, in map[shard.HostID]bool) bool {
	side := shard.Side{Voters: len(hosts)}
	for _, h := range hosts {
		if in[h] {
			side.Reachable++
		}
	}
	return side.HasMajority()
}

func encodeSpecs(specs []codec.NewShard) (requests [][]byte) {
	for len(specs) > 0 {
		n := 0
		for size := 0; n < len(specs) && size < callBytes; n++ {
			size += specBytes + len(specs[n].Kind) + len(specs[n].Params)
		}
		requests, specs = append(requests, codec.EncodeSpecs(specs[:n])), specs[n:]
	}
	return requests
}
