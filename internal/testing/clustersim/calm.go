package clustersim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// sweepTime is how long an expired key may stay on a disk in the calm. It allows for
// one failed sweep, and for the host to start.
const sweepTime = 25 * time.Second

// An endState is the cluster as the calm leaves it.
type endState struct {
	shards  []cluster.ShardStatus // the directory is the last
	entries []ops.Entry
	// swept is set if no expired key may be on a disk.
	swept bool
	// lastMade is the store's newest shard as of the survey. One may still split by size after that.
	lastMade shard.ID
}

// calm waits until the cluster has mended itself, and then checks all that it holds.
func (w *world) calm(r *rand.Rand) {
	for _, p := range w.processes() {
		p.faults.cutAfter.Store(0)
		p.faults.failAfter.Store(0)
		p.stalledUntil.Store(min(p.stalledUntil.Load(), 1))
	}
	var end endState
	settled := func() (err error) {
		end.lastMade = w.layout.lastMade()
		end.shards, err = w.checkSettled(r)
		return err
	}
	if len(w.watching) > 0 && w.await("calm", settled) {
		w.await("watch", func() error { return w.checkWatchers(r) })
	}
	w.endWatching()
	if w.transactions && w.await("calm", settled) {
		w.await("locks", newClient(w, 31).readLast)
	}
	if w.linger && w.await("calm", settled) && sleep(w.running, maxTTL+sweepTime) {
		end.swept = true
		w.reach(expiryChecked)
	}
	reader := newClient(w, w.clients)
	if !w.await("calm", func() (err error) {
		if err := settled(); err != nil {
			return err
		}
		before := end.shards
		if end.entries, err = reader.readAll(); err != nil {
			return err
		}
		// A recorded split, or one by size, can come at any time.
		if err = settled(); err == nil && len(end.shards) != len(before) {
			err = errors.New("shards still split")
		}
		return err
	}) {
		return
	}
	if err := w.backup.check(end.entries); err != nil {
		w.failf("ballast: %w", err)
	}
	nodes := w.members()
	w.endRun()
	w.supervisors.Wait()
	for _, n := range nodes {
		if err := n.inspect(end); err != nil {
			w.failf("disk: host %s: %w", n.name, err)
		}
	}
}

func (w *world) checkReady() error {
	open := w.processes()
	for _, n := range w.members() {
		if p := n.current(); !slices.Contains(open, p) || !p.wasReady() {
			return fmt.Errorf("host %s is not ready", n.name)
		}
	}
	return nil
}

// checkSettled returns the shards if every wish is met, or else the first that is not.
func (w *world) checkSettled(r *rand.Rand) ([]cluster.ShardStatus, error) {
	w.checkMaps()
	p := w.anyProcess(r)
	if err := w.checkReady(); err != nil || !slices.Contains(w.members(), p.node) {
		return nil, errors.Join(err, errors.New("not all hosts are as they should be"))
	}
	ctx, cancel := p.within(w.running, 5*time.Second)
	defer cancel()
	usable, err := w.tidy(ctx, r, p)
	if err != nil {
		return nil, err
	}
	shards, err := p.survey(ctx)
	if err != nil {
		return nil, err
	}
	for _, s := range shards {
		if err := w.checkPlaced(s, p.cluster.Replicas(), usable); err != nil {
			return nil, fmt.Errorf("shard %d, on %v and wanted on %v: %w", s.Range.Shard, w.names(membersOf(s.Status.Membership)), w.names(s.Range.Hosts), err)
		}
	}
	if err := errors.Join(w.orders.checkKept(shards, w.replaced > 0), w.checkEven(shards, usable)); err != nil {
		return nil, err
	}
	for _, n := range w.members() {
		if err := errors.Join(n.current().checkHoldings(shards), n.current().checkNames(shards)); err != nil {
			return nil, fmt.Errorf("host %s: %w", n.name, err)
		}
	}
	if plan, err := p.cluster.Plan(ctx); err != nil || len(plan) > 0 {
		return nil, errors.Join(err, fmt.Errorf("balancing has yet to do %+v", plan))
	}
	return shards, nil
}

// tidy does one thing that is an operator's to do, and then returns an error. When
// nothing is left, it returns the hosts that can take replicas.
func (w *world) tidy(ctx context.Context, r *rand.Rand, p *process) (usable []shard.HostID, _ error) {
	did := func(what string, err error) error {
		w.logf("%s: %s: %v", p.name, what, err)
		return errors.Join(errors.New("the operator has to "+what), err)
	}
	if err := p.cluster.Keys(kv.Kind).Refresh(ctx); err != nil {
		return nil, err
	}
	if err := p.finishAdoptions(ctx); err != nil {
		return nil, err
	}
	hosts, members := p.cluster.Hosts(), w.members()
	for _, h := range hosts {
		switch {
		case !slices.Contains(members, w.node(h.ID)):
			return nil, did("expel "+h.Name, p.expel(ctx, h.ID))
		case !h.Live || h.LowDisk:
			return nil, fmt.Errorf("%s takes %s to be down or low on disk", p.name, h.Name)
		case !h.Draining:
			usable = append(usable, h.ID)
		}
	}
	switch {
	case len(hosts) < len(members):
		return nil, fmt.Errorf("%s does not know all the hosts", p.name)
	case len(usable) < p.cluster.Replicas():
		w.addNode(r, nil)
		return nil, did("add a host", nil)
	case !p.cluster.Balancing():
		return nil, did("turn balancing on", p.cluster.SetBalance(ctx, true))
	case len(w.backup.parts) > 0:
		return nil, did("load a part of the backup", w.loadPart(p))
	}
	return usable, nil
}

// expel removes a host that is gone. If that is refused, a split may be waiting for a
// move that waits for the host, so it cancels such moves.
func (p *process) expel(ctx context.Context, id shard.HostID) error {
	refusal := p.cluster.Expel(ctx, id)
	if refusal == nil {
		return nil
	}
	shards, err := p.survey(ctx)
	for _, s := range shards {
		if m := s.Status.Membership; m.Phase == shard.CatchUp && slices.Contains(m.Learners, id) {
			p.w.orders.unsettle(s.Range.Shard)
			err = errors.Join(err, p.cluster.CancelMove(ctx, s.Range.Shard))
		}
	}
	return errors.Join(refusal, err)
}

// checkPlaced holds a shard to the aims in docs/operations.md, without asking the planner.
func (w *world) checkPlaced(s cluster.ShardStatus, replicas int, usable []shard.HostID) error {
	m, isDirectory := s.Status.Membership, s.Range.Shard == cluster.DirectoryID
	switch {
	case !s.HasQuorum() || m.Phase != shard.Stable || !m.Committed || len(s.Failures) > 0:
		return fmt.Errorf("it is not at rest: %+v", s.Status)
	case !sameHosts(m.Voters, s.Range.Hosts):
		return errors.New("the directory has it elsewhere")
	case len(without(membersOf(m), usable)) > 0:
		return errors.New("it is on a host that drains or is gone")
	case slices.Contains(m.Voters, s.PinnedLeader) && s.Status.Leader != s.PinnedLeader && !isDirectory:
		return errors.New("its chosen leader does not lead")
	case s.Pinned:
	case !isDirectory && len(m.Voters) != replicas, isDirectory && len(m.Voters) < min(max(replicas, 3), len(usable)):
		return fmt.Errorf("the replication factor is %d", replicas)
	case s.PinnedLeader == 0 && w.countZones(m.Voters) < min(len(m.Voters), w.countZones(usable)):
		return errors.New("it could be in more zones")
	}
	return nil
}

// checkEven checks the spread of replicas, unless zones or pins come first.
func (w *world) checkEven(shards []cluster.ShardStatus, usable []shard.HostID) error {
	load := map[shard.HostID]int{}
	for _, id := range usable {
		load[id] = 0
	}
	for _, s := range shards[:len(shards)-1] {
		if w.zones > 0 || s.Pinned || s.PinnedLeader != 0 {
			return nil
		}
		for _, id := range s.Range.Hosts {
			load[id]++
		}
	}
	if counts := slices.Sorted(maps.Values(load)); counts[len(counts)-1] > counts[0]+1 {
		return fmt.Errorf("the hosts have %v replicas", counts)
	}
	return nil
}

// checkHoldings checks that the host has the newest map, a replica of just the shards
// that count on it, and in each the slots that the map gives it.
func (p *process) checkHoldings(shards []cluster.ShardStatus) error {
	replicas, err := p.replicas()
	if err != nil {
		return err
	}
	if len(p.ranges()) != len(slices.DeleteFunc(slices.Clone(shards), func(s cluster.ShardStatus) bool { return s.Kind != kv.Kind })) {
		return errors.New("its map has other shards")
	}
	for _, s := range shards {
		var holder shard.ID
		if slices.Contains(membersOf(s.Status.Membership), p.host.ID()) {
			holder = s.Range.Shard
			i := slices.IndexFunc(replicas, func(r shard.Status) bool { return r.ID == holder })
			if i < 0 {
				return fmt.Errorf("it has no replica of shard %d", holder)
			}
			replicas = slices.Delete(replicas, i, i+1)
		}
		first, last := ops.SlotSpan(s.Range.Start, s.Range.End)
		for _, slot := range []int{first, last} {
			if got := p.store.LocalShard(slot); got != holder && s.Kind == kv.Kind {
				return fmt.Errorf("slot %d is held by shard %d, and not %d", slot, got, holder)
			}
		}
	}
	if len(replicas) > 0 {
		return fmt.Errorf("it still has a replica of shard %d", replicas[0].ID)
	}
	return nil
}

// readAll has each host serve a write and a scan, compares the replicas, and returns
// all that the store holds.
func (c *client) readAll() (entries []ops.Entry, err error) {
	var p *process
	for _, n := range c.members() {
		p = n.current()
		if _, err := c.do(p, ops.Txn{Ops: []ops.Op{{Kind: ops.Delete, Key: []byte("unused")}}}); err != nil {
			return nil, fmt.Errorf("a write through %s: %w", p.name, err)
		}
		if _, err = c.scan(p, ops.Scan{Prefix: []byte(keyPrefix), Bare: true}); err != nil {
			return nil, fmt.Errorf("a scan through %s: %w", p.name, err)
		}
		for _, name := range busyRooms {
			if err := c.readRoom(p, name); err != nil && p.host.Level() > 1 {
				return nil, fmt.Errorf("reading %q through %s: %w", name, p.name, err)
			}
		}
	}
	ctx, cancel := p.within(c.running, 5*time.Second)
	defer cancel()
	verdicts, err := p.cluster.Verify(ctx)
	directory, err2 := p.cluster.Verify(ctx, cluster.DirectoryID)
	err = errors.Join(err, err2)
	for _, v := range append(verdicts, directory...) {
		if len(v.Differing) > 0 {
			c.failf("hashes: the replicas of shard %d on %v differ", v.Shard, c.names(v.Differing))
		}
		if !v.OK() {
			err = fmt.Errorf("the replicas cannot be compared: %+v", v)
		}
	}
	if err != nil {
		return nil, err
	}
	if entries, err = c.scan(p, ops.Scan{}); err != nil {
		return nil, err
	}
	if n, err := p.store.Count(ctx); err != nil || int(n) != len(entries) {
		return nil, errors.Join(err, fmt.Errorf("a scan lists %d keys, and the count is %d", len(entries), n))
	}
	return entries, nil
}
