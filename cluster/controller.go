package cluster

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/maphash"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/shard"
)

// The controller runs on whichever host leads the directory, and keeps nothing
// that the next could not read from the directory and the shards. A deposed one
// that does not know it yet is harmless: each of its writes to the directory, and
// each change of members, holds only if nothing has happened since it looked.
//
// At rest it asks each host for one number a tick, and looks at no shard.

const (
	callChanges = "cluster.changes"
	// recheckInterval bounds the wait for anything that no event announces.
	recheckInterval = 5 * time.Minute
	// maxRetryTicks bounds the pause after rounds that did not get their way.
	maxRetryTicks = 32
	// restPerSurvey keeps surveys to a fifth of the time, however much is changing.
	restPerSurvey = 4
)

// countChanges counts what happens to this host's replicas, for the controller.
func (c *Cluster) countChanges(ctx context.Context) {
	// A host that restarts must not come back to the count that it had.
	c.changes.Add(uint64(time.Now().UnixNano()))
	for range c.host.Events(ctx) {
		c.changes.Add(1)
	}
}

func (c *Cluster) serveChanges(context.Context, shard.HostID, []byte) ([]byte, error) {
	return binary.BigEndian.AppendUint64(nil, c.changes.Load()), nil
}

// digestChanges returns a number that differs once any shard has another leader
// or other members.
func (c *Cluster) digestChanges(ctx context.Context, seed maphash.Seed) uint64 {
	var sum atomic.Uint64
	c.callAll(ctx, callChanges, callTimeout, func(count []byte) { sum.Add(maphash.Bytes(seed, count)) })
	return sum.Load()
}

// control is the controller for each spell in which this host leads the directory.
func (c *Cluster) control(ctx context.Context) {
	for ctx.Err() == nil {
		spell, end := context.WithCancel(ctx)
		lead, _, err := c.host.Shard(DirectoryID).Leadership(spell)
		if err == nil {
			c.controlWhile(lead)
		}
		// A replica that has failed may be rebuilt, and lead after all.
		if end(); err != nil && (!errors.Is(err, shard.ErrReplicaFailed) || !c.sleep(ctx, c.tick)) {
			return
		}
	}
}

// premises are what a plan rests on, apart from the shards themselves.
type premises struct {
	hosts  []placement.Host
	policy uint64
}

func (p premises) equal(q premises) bool {
	return p.policy == q.policy && slices.Equal(p.hosts, q.hosts)
}

// premises brings this host's map up to date from its own replica of the directory.
func (c *Cluster) premises(ctx context.Context) (premises, error) {
	err := c.fetch(ctx, c.host.Shard(DirectoryID).ReadStale)
	policy := c.policy()
	return premises{c.places(policy, steadyTicks*c.tick), policy.GetVersion()}, err
}

func (c *Cluster) controlWhile(ctx context.Context) {
	var (
		seed             = maphash.MakeSeed()
		last             premises
		changes, version uint64
		due              time.Time // of the next round, if nothing changes before
		retry            time.Duration
		strayed          strays
	)
	for pause := c.tick; c.sleep(ctx, pause); {
		pause = c.tick
		now, err := c.premises(ctx)
		// Until this host is steady itself, it has watched none for long enough.
		if err != nil || !slices.ContainsFunc(now.hosts, func(h placement.Host) bool { return h.ID == c.host.ID() && h.Live }) {
			continue
		}
		digest := c.digestChanges(ctx, seed)
		if now.equal(last) && digest == changes && c.version() == version && time.Now().Before(due) {
			continue
		}
		last, changes, version = now, digest, c.version()
		began := time.Now()
		l, err := c.look(ctx, now.hosts)
		pause = max(c.tick, restPerSurvey*time.Since(began))
		if err == nil {
			r := newRound(c, now, l, strayed)
			err, strayed = r.run(ctx), r.straying
		}
		if c.version() != version {
			c.announce(ctx)
		}
		if err == nil {
			due, retry = time.Now().Add(recheckInterval), 0
			continue
		}
		c.log.Debug("Placement is left to another round", "error", err)
		retry = min(max(2*retry, c.tick), maxRetryTicks*c.tick)
		due = time.Now().Add(retry)
	}
}
