package registry

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

const (
	// idsPerRequest bounds a message to about a megabyte.
	idsPerRequest = 1 << 14
	// patienceTimeouts is how many election timeouts a live host gets to answer.
	patienceTimeouts = 10
)

// replies are those of the hosts that answered.
type replies map[shard.HostID]*wire.RegistryReply

// ask sends each host its request. It returns when every host that is awaited has
// answered or failed.
func (r *Registry) ask(ctx context.Context, hosts []shard.HostID, awaited func(shard.HostID) bool, request func(shard.HostID) []byte) replies {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithTimeout(ctx, patienceTimeouts*r.config.Timeout)
	defer cancel()
	type outcome struct {
		from  shard.HostID
		reply *wire.RegistryReply
	}
	outcomes := make(chan outcome, len(hosts))
	for _, h := range hosts {
		wg.Go(func() {
			reply := new(wire.RegistryReply)
			if b, err := r.config.Call(ctx, h, request(h)); err != nil || proto.Unmarshal(b, reply) != nil {
				reply = nil
			}
			outcomes <- outcome{h, reply}
		})
	}
	got, left := replies{}, slices.Clone(hosts)
	for slices.ContainsFunc(left, awaited) {
		select {
		case o := <-outcomes:
			if left = slices.DeleteFunc(left, func(h shard.HostID) bool { return h == o.from }); o.reply != nil {
				got[o.from] = o.reply
			}
		case <-time.After(r.config.Timeout / 10):
		}
	}
	return got
}

// askLive sends one request to every host, and waits for those that are live.
func (r *Registry) askLive(ctx context.Context, q *wire.RegistryRequest) replies {
	return r.ask(ctx, r.config.Hosts(), r.config.Live, toAll(q))
}

func toAll(q *wire.RegistryRequest) func(shard.HostID) []byte {
	b := marshal(q)
	return func(shard.HostID) []byte { return b }
}

// quorum returns the hosts that answered as the newest acceptors, and how many of them
// make a majority. With no acceptors, no number of them does.
func (got replies) quorum() (voters []shard.HostID, majority int) {
	newest := got.newestAcceptors()
	for _, h := range newest.hosts {
		if a := acceptorsFromWire(got[h].GetAcceptors()); a.open() && a.ballot == newest.ballot {
			voters = append(voters, h)
		}
	}
	return voters, len(newest.hosts)/2 + 1
}

func (got replies) newestAcceptors() (newest acceptors) {
	for _, reply := range got {
		if a := acceptorsFromWire(reply.GetAcceptors()); a.ballot > newest.ballot {
			newest = a
		}
	}
	return newest
}

// pause waits for a random time of up to limit, so that rivals fall out of step.
func pause(ctx context.Context, limit time.Duration) error {
	backoff.Sleep(ctx, rand.N(limit)+1)
	return context.Cause(ctx)
}
