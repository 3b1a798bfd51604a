package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/lni/dragonboat/v4"
	session "github.com/lni/dragonboat/v4/client"
	"github.com/lni/dragonboat/v4/config"
	"github.com/lni/dragonboat/v4/logger"
	"github.com/lni/dragonboat/v4/plugin/tan"
	"github.com/lni/dragonboat/v4/statemachine"
	"golang.org/x/sync/errgroup"
)

var (
	dragonboatPebble = dragonboatWith("dragonboat", dragonTuning{})
	dragonboatTan    = dragonboatWith("dragonboat-tan", dragonTuning{Tan: true})
)

func dragonboatWith(name string, t dragonTuning) contender {
	return contender{name, func(ctx context.Context, e *env, dir string, groups int) (system, error) {
		p, err := newPlan(e, dir, hostCount)
		if err != nil {
			return nil, err
		}
		return openDragons(ctx, p, hostCount, groups, t)
	}}
}

type dragonTuning struct {
	// Tan replaces Pebble. It has a file for each group, so it suits one group.
	Tan bool
	// Failover gives every replica raft-host's timers: a heartbeat each 100 ms
	// and an election after 1 s. Otherwise the timers are those best for speed.
	Failover bool
}

var quietDragons = sync.OnceFunc(func() {
	logger.SetLoggerFactory(func(string) logger.ILogger { return dragonLogger{} })
})

// openDragon starts one host with a replica of every group. It never takes a snapshot.
func (p plan) openDragon(ctx context.Context, i, groups int, counts *tally, t dragonTuning) (*dragonboat.NodeHost, error) {
	quietDragons()
	hostConfig := config.NodeHostConfig{NodeHostDir: p.hostDir(i), RaftAddress: p.Addrs[i], RTTMillisecond: 100}
	if groups >= 1000 && !t.Failover {
		// Every group is ticked, which at this size takes much of a core.
		hostConfig.RTTMillisecond = 250
	}
	// With one of each, all groups share a sync: several times the speed of the defaults.
	hostConfig.Expert.Engine = config.EngineConfig{ExecShards: 1, CommitShards: 1, ApplyShards: 1, SnapshotShards: 1, CloseShards: 8}
	hostConfig.Expert.LogDB = config.GetDefaultLogDBConfig()
	hostConfig.Expert.LogDB.Shards = 1
	if t.Tan {
		hostConfig.Expert.LogDBFactory = tan.Factory
	}
	h, err := dragonboat.NewNodeHost(hostConfig)
	if err != nil {
		return nil, err
	}
	members := map[uint64]string{1: p.Addrs[0], 2: p.Addrs[1], 3: p.Addrs[2]}
	for group := range groups {
		// Leaders are spread evenly, beat seldom, and are never deposed by a slow moment.
		c := config.Config{ShardID: uint64(group + 1), ReplicaID: uint64(i + 1), HeartbeatRTT: 3, ElectionRTT: 600}
		switch {
		case t.Failover:
			c.HeartbeatRTT, c.ElectionRTT, c.CheckQuorum = 1, 10, true
		case group%hostCount == i:
			c.ElectionRTT = 7
		}
		machine := func(_, _ uint64) statemachine.IConcurrentStateMachine { return dragonCounter{counts.add()} }
		if err := errors.Join(ctx.Err(), h.StartConcurrentReplica(members, false, machine, c)); err != nil {
			h.Close()
			return nil, err
		}
	}
	return h, nil
}

// dragons is the hosts of a dragonboat cluster that are in this process.
type dragons struct {
	tallies
	hosts    []*dragonboat.NodeHost
	leaders  []*dragonboat.NodeHost
	sessions []*session.Session
	// timeout bounds each request.
	timeout time.Duration
}

func openDragons(ctx context.Context, p plan, hosts, groups int, t dragonTuning) (*dragons, error) {
	c := &dragons{tallies: make(tallies, hosts), hosts: make([]*dragonboat.NodeHost, hosts), timeout: 10 * time.Second}
	var g errgroup.Group
	for i := range c.hosts {
		g.Go(func() (err error) {
			c.hosts[i], err = p.openDragon(ctx, i, groups, &c.tallies[i], t)
			return err
		})
	}
	err := g.Wait()
	for group := 0; group < groups && err == nil; group++ {
		err = until(ctx, 10*time.Millisecond, func() error {
			leader, err := c.leader(group)
			if err == nil {
				h := c.hosts[leader%hosts]
				c.leaders, c.sessions = append(c.leaders, h), append(c.sessions, h.GetNoOPSession(uint64(group+1)))
			}
			return err
		})
	}
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}

// leader returns the host that leads a group, as the first host sees it.
func (c *dragons) leader(group int) (int, error) {
	id, _, known, err := c.hosts[0].GetLeaderID(uint64(group + 1))
	if err == nil && !known {
		err = fmt.Errorf("group %d has no leader", group)
	}
	return int(id) - 1, err
}

func (c *dragons) close() error {
	var wg sync.WaitGroup
	for _, h := range c.hosts {
		if h != nil {
			wg.Go(h.Close)
		}
	}
	wg.Wait()
	return nil
}

func (c *dragons) client(slots int, reads bool) client {
	return &dragonClient{dragons: c, reads: reads, pending: make([]dragonRequest, slots)}
}

// dragonClient uses the asynchronous calls even to block, which spares dragonboat
// a context and a timer for each request.
type dragonClient struct {
	*dragons
	reads   bool
	pending []dragonRequest
	answer  uint64
}

type dragonRequest struct {
	host  *dragonboat.NodeHost
	state *dragonboat.RequestState
}

func (c *dragonClient) submit(slot, group int, payload []byte) (err error) {
	r := &c.pending[slot]
	if r.host = c.leaders[group]; c.reads {
		r.state, err = r.host.ReadIndex(uint64(group+1), c.timeout)
	} else {
		r.state, err = r.host.Propose(c.sessions[group], payload, c.timeout)
	}
	if err != nil && errors.Is(err, dragonboat.ErrSystemBusy) {
		return errRefused
	}
	return err
}

var errDragon = errors.New("timed out or terminated")

func (c *dragonClient) wait(slot int) error {
	r := c.pending[slot]
	defer r.state.Release()
	switch result := <-r.state.AppliedC(); {
	case result.Dropped():
		return errRefused
	case !result.Completed():
		return errDragon
	case !c.reads:
		return nil
	}
	c.answer = 0
	if _, err := r.host.ReadLocalNode(r.state, &c.answer); err != nil {
		return err
	}
	if c.answer == 0 {
		return errStale
	}
	return nil
}

// dragonCounter is of dragonboat's concurrent kind, the one that applies in batches.
type dragonCounter struct{ *count }

func (c dragonCounter) Update(entries []statemachine.Entry) ([]statemachine.Entry, error) {
	c.Add(uint64(len(entries)))
	return entries, nil
}

func (c dragonCounter) Lookup(into any) (any, error) {
	*into.(*uint64) = c.Load()
	return into, nil
}

func (c dragonCounter) PrepareSnapshot() (any, error) { return c.bytes(), nil }

func (dragonCounter) SaveSnapshot(state any, w io.Writer, _ statemachine.ISnapshotFileCollection, _ <-chan struct{}) error {
	_, err := w.Write(state.([]byte))
	return err
}

func (c dragonCounter) RecoverFromSnapshot(r io.Reader, _ []statemachine.SnapshotFile, _ <-chan struct{}) error {
	return c.restore(r)
}

func (dragonCounter) Close() error { return nil }

type dragonLogger struct{}

func (dragonLogger) SetLevel(logger.LogLevel)          {}
func (dragonLogger) Debugf(string, ...any)             {}
func (dragonLogger) Infof(string, ...any)              {}
func (dragonLogger) Warningf(string, ...any)           {}
func (dragonLogger) Errorf(string, ...any)             {}
func (dragonLogger) Panicf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
