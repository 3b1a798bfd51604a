package campaign

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
)

const (
	move  = "move"
	split = "split"
	drain = "drain"
)

// An operator makes one kind of change again and again, with the command line.
// The operators know nothing of each other, so their changes collide.
type operator struct {
	kind   string
	maxGap time.Duration
	// try reports whether the change was made.
	try func(*round, *rand.Rand) bool
}

var operators = []operator{
	{move, 4 * time.Second, (*round).move},
	{split, 16 * time.Second, (*round).split},
	{drain, 30 * time.Second, (*round).drain},
}

// run goes on after ctx ends until it has succeeded once, for as long as patience
// lasts: on a slow machine a short round's faults can foil every try.
func (o operator) run(ctx context.Context, r *round, random *rand.Rand) {
	done := false
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-time.After(time.Duration(random.Int64N(int64(o.maxGap)))):
			done = o.once(r, random) || done
		}
	}
	for giveUp := time.Now().Add(harness.Patience); !done && time.Now().Before(giveUp) && !r.t.Failed(); {
		time.Sleep(time.Second)
		done = o.once(r, random)
	}
}

func (o operator) once(r *round, random *rand.Rand) bool {
	done := o.try(r, random)
	if done {
		r.count(o.kind)
	}
	return done
}

// command may fail, as commands do among faults, but not by wrong usage or a crash.
func (r *round) command(tag string, args ...string) bool {
	began := r.now()
	result := r.cluster.Run(args...)
	text := strings.Join(args, " ")
	if result.Status != 0 {
		_, why, _ := strings.Cut(result.Stderr, "raft-host: ")
		text += fmt.Sprintf(": failed: %.300q", why)
	}
	if r.note(tag, began, text); result.Status != 0 && result.Status != 1 && r.t.Context().Err() == nil {
		r.t.Errorf("%s: %v", text, result)
	}
	return result.Status == 0
}

func (r *round) shards() []harness.Shard {
	var list struct{ Shards []harness.Shard }
	if result := r.cluster.Run("shard", "list", "--json", "--timeout", "2s"); result.Status == 0 {
		if err := json.Unmarshal([]byte(result.Stdout), &list); err != nil {
			r.t.Error(err)
		}
	}
	return list.Shards
}

// busyShard picks a shard that clients are using.
func (r *round) busyShard(random *rand.Rand) (harness.Shard, bool) {
	slot := ops.Slot([]byte(r.key(random.IntN(liveKeys)).name))
	for _, s := range r.shards() {
		if s.Slots[0] <= slot && slot <= s.Slots[1] && len(s.Voters) > 0 {
			return s, true
		}
	}
	return harness.Shard{}, false
}

func (r *round) move(random *rand.Rand) bool {
	s, found := r.busyShard(random)
	to := random.Perm(len(hostNames))[:[]int{3, 3, 3, 3, 4, 5}[random.IntN(6)]]
	slices.Sort(to)
	if !found || namesOf(to) == strings.Join(s.Voters, ",") {
		return false
	}
	return r.command(move, "shard", "move", fmt.Sprint(s.ID), "--to", namesOf(to), "--timeout", "20s")
}

func (r *round) split(random *rand.Rand) bool {
	s, found := r.busyShard(random)
	return found && r.command(split, "shard", "split", fmt.Sprint(s.ID), "--timeout", "20s")
}

// drain empties a host that holds replicas, and puts it back in service.
func (r *round) drain(random *rand.Rand) bool {
	s, found := r.busyShard(random)
	if !found {
		return false
	}
	name := s.Voters[random.IntN(len(s.Voters))]
	if !slices.Contains(hostNames, name) {
		return false // It is a lost host, whose name another has taken.
	}
	drained := r.command(drain, "host", "drain", name, "--timeout", "40s")
	// Overlapping faults can keep the directory from a quorum for many time-outs.
	for giveUp := time.Now().Add(harness.Patience); !r.command(drain, "host", "drain", name, "--cancel") && r.t.Context().Err() == nil; time.Sleep(time.Second) {
		if time.Now().After(giveUp) {
			r.t.Errorf("host %s could not be put back in service", name)
			break
		}
	}
	return drained
}
