// Package controller takes shards to where they belong. Each pass surveys the hosts,
// decides by a pure function what to do (decide.go), and does it (pass.go).
//
// The controller runs on whichever host leads the directory, and keeps nothing
// that the next could not read from the directory and the shards. A deposed one
// that does not know it yet is harmless: each of its writes to the directory, and
// each change of members, holds only if nothing has happened since it looked.
//
// At rest it asks each host for one number a tick, and looks at no shard.
package controller

import (
	"context"
	"errors"
	"hash/maphash"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/shard"
)

// Config is the host and its settings, which cluster.Config describes.
type Config struct {
	Host *host.Host
	Log  *slog.Logger
	Dir  string
	// Tick is half an election timeout, and paces placement.
	Tick, ReplaceAfter time.Duration
	MaxMoves           int
	MinFreeBytes       int64
}

// A Controller moves replicas and leaders while its host leads the directory.
type Controller struct {
	*Config
	Directory *directory.Client
	Monitor   *Monitor
	Surveyor  *Surveyor
	// Finish completes the creations and deletions that others left, until its context ends.
	Finish func(context.Context)
}

const (
	// recheckInterval bounds the wait for anything that no event announces.
	recheckInterval = 5 * time.Minute
	// maxRetryTicks bounds the pause after passes that left work undone.
	maxRetryTicks = 32
	// restPerSurvey keeps surveys to a fifth of the time, however much is changing.
	restPerSurvey = 4
	// restPerRecheck keeps them to a five-hundredth while nothing is.
	restPerRecheck = 500
)

// Run acts as the controller whenever this host leads the directory.
func (c *Controller) Run(ctx context.Context) {
	for ctx.Err() == nil {
		term, end := context.WithCancel(ctx)
		leading, _, err := c.Host.Shard(directory.ID).Leadership(term)
		if err == nil {
			var also sync.WaitGroup
			also.Go(func() { c.Finish(leading) })
			c.lead(leading)
			also.Wait()
		}
		// A replica that has failed may be rebuilt, and lead after all.
		if end(); err != nil && (!errors.Is(err, shard.ErrReplicaFailed) || !peers.Sleep(ctx, c.Host, c.Tick)) {
			return
		}
	}
}

// conditions are what a plan rests on, apart from the shards themselves.
type conditions struct {
	hosts  []placement.Host
	policy uint64
}

func (p conditions) equal(q conditions) bool {
	return p.policy == q.policy && slices.Equal(p.hosts, q.hosts)
}

// conditions brings this host's map up to date from its own replica of the directory.
func (c *Controller) conditions(ctx context.Context) (conditions, error) {
	err := c.Directory.FetchStale(ctx)
	policy := c.Directory.Policy()
	return conditions{c.Monitor.Hosts(policy, steadyTicks*c.Tick), policy.GetVersion()}, err
}

func (c *Controller) lead(ctx context.Context) {
	var (
		seed             = maphash.MakeSeed()
		last             conditions
		changes, version uint64
		due              time.Time // The next pass is then, unless something changes first.
		retries          int
		previous         misplaced
	)
	for pause := c.Tick; peers.Sleep(ctx, c.Host, pause); {
		pause = c.Tick
		now, err := c.conditions(ctx)
		// Until this host is steady itself, it has watched none for long enough.
		if err != nil || !slices.ContainsFunc(now.hosts, func(h placement.Host) bool { return h.ID == c.Host.ID() && h.Live }) {
			continue
		}
		digest := c.Surveyor.digestChanges(ctx, seed)
		if now.equal(last) && digest == changes && c.Directory.Changes() == version && time.Now().Before(due) {
			continue
		}
		last, changes, version = now, digest, c.Directory.Changes()
		began := time.Now()
		l, err := c.Surveyor.Layout(ctx, now.hosts)
		var todo *actions
		if err == nil {
			todo = decide(l, c.Directory.Policy().GetManual(), previous)
		}
		took := time.Since(began)
		pause = max(c.Tick, restPerSurvey*took)
		if err == nil {
			p := &pass{Controller: c, actions: todo, conditions: now, end: time.Now().Add(passTicks * c.Tick)}
			err, previous = p.run(ctx), todo.misplaced
		}
		if c.Directory.Changes() != version {
			c.Directory.Announce(ctx)
		}
		if err == nil {
			due, retries = time.Now().Add(max(recheckInterval, restPerRecheck*took)), 0
			continue
		}
		c.Log.Debug("Placement is left to another round", "error", err)
		due = time.Now().Add(backoff.Delay(retries, c.Tick, maxRetryTicks*c.Tick))
		retries++
	}
}
