package clustersim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/testing/swarm"
	"github.com/rafthost/raft-host/shard"
)

// A room is the state machine of the named shards. Its history is checked as a key's is:
// a write appends, and deleting the shard erases.
type room struct{ Text string }

func (r *room) Apply(line string, _ shard.Stamp) (string, error) { r.Text += line; return r.Text, nil }
func (r *room) Query(struct{}) (string, error)                   { return r.Text, nil }

var roomKind = shard.InMemory("room", &room{})

// busyRooms are created and deleted over and over. Every other name is never deleted.
var busyRooms = []string{"room/x", "room/y"}

const maxKeptRooms = 6

// rooms is what callers have been told of named shards.
type rooms struct {
	mu sync.Mutex
	// kept has the shard of each name that is never deleted, once a call has returned it.
	kept map[string]shard.ID
	// names has the name with which any replica of a shard was opened.
	names map[shard.ID]string
	// unadopted are the shards that operators have begun to make with Host.Create.
	unadopted map[string]host.Spec
	asked     int
}

func newRooms() *rooms {
	return &rooms{kept: map[string]shard.ID{}, names: map[shard.ID]string{}, unadopted: map[string]host.Spec{}}
}

func (r *rooms) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// nextKept numbers a new name, or returns zero if there are enough.
func (r *rooms) nextKept() (n int) {
	r.locked(func() {
		if r.asked < maxKeptRooms {
			r.asked++
			n = r.asked
		}
	})
	return n
}

func (r *rooms) keptIDs() (ids []shard.ID) {
	r.locked(func() { ids = slices.Sorted(maps.Values(r.kept)) })
	return ids
}

// mayBeGone reports a named shard that may have been deleted, or given up before it was ready.
func (r *rooms) mayBeGone(id shard.ID) (may bool) {
	r.locked(func() { may = r.names[id] != "" && r.kept[r.names[id]] != id })
	return may
}

func (p *process) rooms() cluster.TypedNames[string, string, struct{}, string] {
	return cluster.BindNames(roomKind, p.cluster)
}

// openRoom checks that no ID is given to two names.
func (p *process) openRoom(info shard.Info) (shard.StateMachine, error) {
	if name, err := cluster.NameOf(info); err == nil {
		var before string
		p.w.named.locked(func() { before, p.w.named.names[info.ID] = p.w.named.names[info.ID], name })
		if before == "" {
			p.pass(roomOpening)
		} else if before != name {
			p.w.failf("names: shard %d is both %q and %q", info.ID, before, name)
		}
	}
	return roomKind.Open(info)
}

// keep checks that every caller is given the same shard for a name.
func (w *world) keep(name string, id shard.ID) {
	var before shard.ID
	w.named.locked(func() { before, w.named.kept[name] = w.named.kept[name], id })
	if before != 0 && before != id {
		w.failf("names: %q is both shard %d and shard %d", name, before, id)
	} else if before != 0 {
		w.reach(raceSettled)
	}
}

// raceToCreate has one host, or several at once, create a new name.
func (a actor) raceToCreate() {
	n := a.named.nextKept()
	if n == 0 {
		return
	}
	name := fmt.Sprint("kept/", n)
	a.passSoon(createAsked)
	for i := swarm.Pick(a.r, 1, 3, 3); i > 0 && a.p != nil; i, a.p = i-1, a.anyProcess(a.r) {
		p := a.p
		a.command("create "+name, func(ctx context.Context) error {
			ids, err := p.rooms().Create(ctx, name)
			if err == nil {
				p.w.keep(name, ids[0])
			} else if errors.Is(err, shard.ErrOutcomeUnknown) {
				p.w.reach(createLeft)
			}
			return err
		})
	}
}

func (a actor) deleteRoom() {
	name := swarm.Pick(a.r, busyRooms...)
	a.passSoon(deleteAsked)
	a.command("delete "+name, func(ctx context.Context) error {
		began := a.history.now()
		err := a.p.rooms().Delete(ctx, name)
		if err == nil {
			a.history.add(name, call{kind: callErase}, began, true)
		} else if errors.Is(err, shard.ErrOutcomeUnknown) {
			a.history.add(name, call{kind: callErase}, began, false)
			a.reach(deleteLeft)
		}
		return err
	})
}

// adopt makes a shard past the directory, and then hands it over.
func (a actor) adopt() {
	voters := a.someHosts(3)
	if a.p.host.Level() < 2 || len(voters) < 3 {
		return
	}
	n := a.named.nextKept()
	if n == 0 {
		return
	}
	name, spec := fmt.Sprint("adopted/", n), host.Spec{ID: cluster.DirectoryID + shard.ID(n), Kind: roomKind.Name(), Voters: voters}
	ended := a.orders.invite(voters...)
	a.named.locked(func() { a.named.unadopted[name] = spec })
	a.command("create and adopt "+name, func(ctx context.Context) error {
		err := a.p.createAndAdopt(ctx, name, spec)
		ended(err)
		return err
	})
}

func (p *process) createAndAdopt(ctx context.Context, name string, spec host.Spec) error {
	if err := p.host.Create(ctx, spec); err != nil {
		return err
	}
	if err := p.rooms().Adopt(ctx, name, spec.ID); err != nil {
		return err
	}
	p.w.named.locked(func() { delete(p.w.named.unadopted, name) })
	p.w.keep(name, spec.ID)
	p.w.reach(roomAdopted)
	return nil
}

// finishAdoptions repeats those that failed.
func (p *process) finishAdoptions(ctx context.Context) error {
	var left map[string]host.Spec
	p.w.named.locked(func() { left = maps.Clone(p.w.named.unadopted) })
	for name, spec := range left {
		if err := p.createAndAdopt(ctx, name, spec); err != nil {
			return fmt.Errorf("adopting %q: %w", name, err)
		}
	}
	return nil
}

// visitRooms writes to and reads the busy rooms until the storm ends.
func (c *client) visitRooms() {
	for n := 0; sleep(c.storm, upTo(c.r, 4*c.requestGap)); n++ {
		p, name := c.anyProcess(c.r), swarm.Pick(c.r, busyRooms...)
		if p == nil {
			continue
		}
		if c.r.IntN(2) == 0 {
			_ = c.readRoom(p, name) // a read that fails says nothing
			continue
		}
		line, began := fmt.Sprintf("%d.%d;", c.id.Client, n), c.history.now()
		ctx, cancel := c.context(p)
		text, err := p.rooms().Write(ctx, name, line)
		if cancel(); err == nil {
			c.history.add(name, call{kind: callAppend, value: line, found: text != line, hasValue: true, got: text}, began, true)
		} else if errors.Is(err, shard.ErrOutcomeUnknown) {
			c.history.add(name, call{kind: callAppend, value: line}, began, false)
		}
	}
}

func (c *client) readRoom(p *process, name string) error {
	ctx, cancel := c.context(p)
	defer cancel()
	began := c.history.now()
	text, err := p.rooms().Read(ctx, name, struct{}{})
	if err != nil && !errors.Is(err, cluster.ErrNoName) {
		return err
	}
	c.history.add(name, call{kind: callRead, found: text != "", hasValue: true, got: text}, began, true)
	return nil
}

// checkNames checks that the shards include every name that a call has returned, and that
// the host lists just their names.
func (p *process) checkNames(shards []cluster.ShardStatus) error {
	if p.host.Level() < 2 {
		return nil
	}
	listed := map[string]shard.ID{}
	for _, s := range shards {
		if s.Name != "" && listed[s.Name] != 0 {
			return fmt.Errorf("two shards are named %q", s.Name)
		} else if s.Name != "" {
			listed[s.Name] = s.Range.Shard
		}
	}
	var kept map[string]shard.ID
	p.w.named.locked(func() { kept = maps.Clone(p.w.named.kept) })
	for name, id := range kept {
		if listed[name] != id {
			return fmt.Errorf("%q was shard %d, and is listed as shard %d", name, id, listed[name])
		}
	}
	ctx, cancel := p.within(p.w.running, time.Second)
	defer cancel()
	if names, err := p.rooms().List(ctx); err != nil || !slices.Equal(names, slices.Sorted(maps.Keys(listed))) {
		return errors.Join(err, fmt.Errorf("it has the names %q", names))
	}
	return nil
}
