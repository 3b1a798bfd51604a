package campaign

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

const (
	upgrade = "upgrade"
	// An upgrade takes one part in upgradeShare of its round.
	upgradeShare = 4
	// thisBuild is a [harness.Host.Program].
	thisBuild = ""
)

// useRelease has the first release found the cluster.
func (r *round) useRelease() {
	for _, name := range hostNames {
		h := r.cluster.Host(name)
		if h == nil {
			h = r.cluster.Add(name)
		}
		h.Program = harness.Release(r.t)
	}
}

// upgrade takes the cluster from the first release to this build, among faults and moves. At
// first a killed host comes back with either binary. Then all get this build, and the level
// is raised. The clients use only what the release has, on keys that nobody watches.
func (r *round) upgrade(doors []door, length time.Duration) {
	r.usePrefix("unwatched/")
	defer r.usePrefix(watchedPrefix)
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(r.t.Context())
	defer stop()
	for i, via := range doors {
		running.Go(func() { r.run(ctx, i, via) })
	}
	if mover := operators[0]; slices.Contains(r.faults, mover.kind) {
		running.Go(func() { mover.run(ctx, r, rand.New(rand.NewPCG(r.seed, 400))) })
	}

	n := &nemesis{round: r, random: rand.New(rand.NewPCG(r.seed, 401)), programs: []string{harness.Release(r.t), thisBuild}}
	mixed, endMixed := context.WithTimeout(ctx, length*2/3)
	defer endMixed()
	n.run(mixed)
	n.programs = []string{thisBuild}
	for _, h := range r.cluster.Hosts {
		if h.Program != thisBuild {
			n.kill([]*harness.Host{h})()
		}
	}

	finish := func() bool { return r.command(upgrade, "upgrade", "finish", "--timeout", "3s") }
	raising, endRaising := context.WithTimeout(ctx, length/3)
	defer endRaising()
	running.Go(func() {
		for raising.Err() == nil && !finish() {
			time.Sleep(beat)
		}
	})
	n.run(raising)
	// Whether or not the faults let it succeed, a repeat must.
	harness.Eventually(r.t, func() error {
		if !finish() {
			return errors.New("the upgrade cannot be finished")
		}
		return nil
	})
	r.count(upgrade)
}
