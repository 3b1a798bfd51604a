package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A Maker takes the place of [host.Host.Create] for the shards of a restore. It is
// given their specs once they are reserved, and may change the Params. They take no
// requests until it has returned nil. If it fails, or its host does, they are removed.
//
// It is called at most once for a shard, and a name or a space that exists is an [ErrNameTaken].
type Maker func(ctx context.Context, specs ...host.Spec) error

// patienceTicks is how long a creation or a deletion is left to the host that began it.
const patienceTicks = 4

// Create returns the shards that have the names, and creates those that do not exist.
// maker may be nil.
func (m *Manager) Create(ctx context.Context, kind string, names []string, maker Maker) ([]shard.ID, error) {
	c := &creation{Manager: m, maker: maker}
	ids := make([]shard.ID, len(names))
	err := c.run(ctx, func() (w work, err error) {
		free, room := map[string]bool{}, directory.MaxBatch
		// Only the names up to the end of the next batch are looked at.
		for i := c.done; i < len(names) && room > 0; i++ {
			switch r := m.directory.Names.ByName(kind, names[i]); {
			case ids[i] != 0:
			case r.GetState() == directory.Ready && maker != nil && !c.own[r.Id]:
				return w, fmt.Errorf("%w: %s %q exists", ErrNameTaken, kind, names[i])
			case r.GetState() == directory.Ready:
				ids[i] = shard.ID(r.Id)
			case r.GetState() == directory.Creating:
				w.creating = append(w.creating, r)
			case r.GetState() == directory.Deleting:
				w.deleting = append(w.deleting, r)
			case !free[names[i]]:
				free[names[i]], w.free = true, append(w.free, &record{Kind: kind, Name: names[i]})
			}
			if ids[i] == 0 {
				room--
			} else if i == c.done {
				c.done++
			}
		}
		if len(w.free) > 0 {
			err = m.checkRoom(kind, len(w.free))
		}
		return w, err
	})
	if err != nil {
		return nil, err
	}
	return ids, nil
}

// AddSpace creates the shards of a key space, unless the cluster has it.
func (m *Manager) AddSpace(ctx context.Context, kind string, splits []string) error {
	var ranges []router.Range
	start := ""
	for _, end := range append(slices.Clip(splits), "") {
		ranges, start = append(ranges, router.Range{Start: start, End: end}), end
	}
	return m.MakeSpace(ctx, kind, ranges, nil)
}

// MakeSpace is AddSpace for the keys and generations of some ranges. maker may be nil. With
// one, the space takes the place of an empty one that a restore is to replace.
func (m *Manager) MakeSpace(ctx context.Context, kind string, ranges []router.Range, maker Maker) error {
	c := &creation{Manager: m, maker: maker}
	return c.run(ctx, func() (w work, _ error) {
		d := m.directory.View().State
		if space := directory.SpaceOf(d, kind); space != nil && (maker == nil || directory.HasSpace(d, kind)) {
			if maker != nil && !c.own[space.Shards[0].Id] {
				return w, fmt.Errorf("%w: the key space %q exists", ErrNameTaken, kind)
			}
			return w, nil
		}
		w.creating = slices.DeleteFunc(m.directory.Names.Unsettled(), func(r *record) bool {
			return r.Kind != kind || r.Name != "" || r.State != directory.Creating
		})
		if len(w.creating) == 0 {
			for _, r := range ranges {
				w.free = append(w.free, &record{Kind: kind, Start: []byte(r.Start), End: []byte(r.End), Generation: r.Generation})
			}
		}
		return w, nil
	})
}

// work is what stands between a caller and its shards.
type work struct{ free, creating, deleting []*record }

// A creation is one call of Create or AddSpace.
type creation struct {
	*Manager
	maker Maker
	// done counts the first names, whose shards exist.
	done int
	// own has the shards that it reserved, and has not given up.
	own map[uint64]bool
}

// run works until look, which sees the directory as it is then, finds nothing to do.
func (c *creation) run(ctx context.Context, look func() (work, error)) error {
	if err := c.Ready(ctx); err != nil {
		return err
	}
	c.own = map[uint64]bool{}
	for round, waits, progressAt := 0, 0, time.Now(); ; round++ {
		var w work
		err := c.directory.Sync(ctx)
		if err == nil {
			w, err = look()
		}
		progress, cause := true, errAnotherHost
		switch {
		case err != nil:
		case len(w.deleting) > 0:
			err = c.remove(ctx, w.deleting)
		case len(w.free) > 0 && c.maker == nil && directory.Restoring(c.directory.View().State):
			err = ErrRestoring
		case len(w.free) > 0 && c.maker != nil && !directory.Restoring(c.directory.View().State):
			err = errRestoreEnded
		case len(w.free) > 0:
			if progress, err = c.reserveAndMake(ctx, w.free); errors.Is(err, errTooFewHosts) {
				cause, err = err, nil
			}
		case len(w.creating) == 0:
			if round > 0 {
				c.directory.Announce(ctx)
			}
			return nil
		default:
			open := slices.DeleteFunc(w.creating, func(r *record) bool { return r.Maker != 0 })
			late := time.Since(progressAt) > patienceTicks*c.Tick
			if progress = len(open) > 0 && (late || c.own[open[0].Id]); progress {
				err = c.make(ctx, open)
			}
		}
		if progress {
			waits, progressAt = 0, time.Now()
		} else if waits++; err == nil && !peers.Sleep(ctx, c.Host, backoff.Delay(waits, c.Tick/512, c.Tick/4)) {
			err = fmt.Errorf("%w: %w", cmp.Or(ctx.Err(), shard.ErrClosed), cause)
		}
		if err != nil {
			return unknownIf(len(c.own) > 0, err)
		}
	}
}

var (
	errRestoreEnded = errors.New("another caller has finished the restore")
	errAnotherHost  = errors.New("another caller is still creating the shard")
	errTooFewHosts  = fmt.Errorf("%w: too few hosts are up to take a new shard", shard.ErrNoQuorum)
)

// reserveAndMake creates those of the shards that no other caller has reserved first, and
// reports whether there were any.
func (c *creation) reserveAndMake(ctx context.Context, free []*record) (bool, error) {
	release, err := c.place(free)
	if err != nil {
		return false, err
	}
	defer release()
	if c.maker != nil {
		for _, r := range free {
			r.Maker = uint64(c.Host.ID())
		}
	}
	reserved, err := c.directory.WriteRecords(ctx, &directorypb.Command{Kind: &directorypb.Command_Reserve{Reserve: &directorypb.Reservation{List: free, Limit: MaxNames}}})
	if err != nil || len(reserved) == 0 {
		return false, err
	}
	for _, r := range reserved {
		c.own[r.Id] = true
	}
	if c.maker != nil {
		err = c.makeWith(ctx, reserved, c.maker)
	} else {
		err = c.make(ctx, reserved)
	}
	// The error is certain only if nobody else has finished the shards meanwhile.
	if err != nil && ctx.Err() == nil && c.directory.Sync(ctx) == nil {
		for _, r := range reserved {
			if c.isGivenUp(r) {
				delete(c.own, r.Id)
			}
		}
	}
	return true, err
}

func (m *Manager) isGivenUp(r *record) bool {
	state := m.directory.Names.ByID(shard.ID(r.Id)).GetState()
	return state == directory.Abandoned || state == directory.Forgotten && m.directory.Placement(shard.ID(r.Id)) == nil
}

// place chooses the records' voters. They count towards their hosts' loads until release,
// so that the callers on one host do not all choose the same.
func (m *Manager) place(records []*record) (release func(), err error) {
	// A host that is long down is still a better voter than none, so it must not count as evacuated.
	policy := &directorypb.Policy{Manual: true, Draining: m.directory.Policy().GetDraining()}
	hosts, ties := m.monitor.Hosts(policy, 0), make([]uint64, len(records))
	for i, r := range records {
		h := fnv.New64a()
		_, _ = h.Write(append([]byte(r.Name), r.Start...)) // it never fails
		ties[i] = h.Sum64()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	load := make([]int, len(hosts))
	for i, h := range hosts {
		load[i] = m.directory.Load(h.ID) + m.chosen[h.ID]
	}
	voters := placement.Choose(hosts, load, int(m.directory.View().State.Replicas), ties)
	if voters == nil {
		return nil, errTooFewHosts
	}
	count := func(n int) {
		for _, v := range slices.Concat(voters...) {
			m.chosen[v] += n
		}
	}
	count(+1)
	for i, r := range records {
		r.Placement = &directorypb.Placement{Voters: directory.HostNumbers(voters[i])}
	}
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		count(-1)
	}, nil
}
