package host_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// faults has one method of the journals on some hosts do something first, such as hang.
type faults struct {
	mu       sync.Mutex
	method   string
	hosts    []string
	do       func()
	released chan struct{}
}

// healthyShard is spared by all faults.
const healthyShard = 1000

func (fs *faults) set(method string, do func(), hosts ...string) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.method, fs.do, fs.hosts = method, do, hosts
}

func (fs *faults) hang(method string, hosts ...string) {
	fs.set(method, func() { <-fs.released }, hosts...)
}

func (fs *faults) release() {
	select {
	case <-fs.released:
	default:
		close(fs.released)
	}
}

// A faulty is a journal with faults.
type faulty struct {
	shard.StateMachine
	faults *faults
	host   string
}

func (m faulty) enter(method string) {
	m.faults.mu.Lock()
	do, due := m.faults.do, m.faults.method == method && slices.Contains(m.faults.hosts, m.host)
	m.faults.mu.Unlock()
	if due {
		do()
	}
}

func (m faulty) Apply(commands []shard.Command) error {
	m.enter("Apply")
	return m.StateMachine.Apply(commands)
}

func (m faulty) Query(query []byte) ([]byte, error) {
	m.enter("Query")
	return m.StateMachine.Query(query)
}

func (m faulty) Snapshot() (shard.Snapshot, error) {
	m.enter("Snapshot")
	s, err := m.StateMachine.Snapshot()
	return faultySnapshot{s, m}, err
}

func (m faulty) Restore(r io.Reader) error { return m.StateMachine.Restore(faultyReader{r, m}) }

type faultyReader struct {
	r       io.Reader
	machine faulty
}

func (r faultyReader) Read(p []byte) (int, error) {
	r.machine.enter("Restore")
	return r.r.Read(p[:min(len(p), 1)])
}

type faultySnapshot struct {
	shard.Snapshot
	machine faulty
}

func (s faultySnapshot) WriteTo(w io.Writer) (int64, error) {
	s.machine.enter("WriteTo")
	return s.Snapshot.WriteTo(w)
}

// A faultyDisk is a faulty that passes for a state machine on disk.
type faultyDisk struct{ faulty }

func (m faultyDisk) Commit(shard.Mark) error { m.enter("Commit"); return nil }
func (m faultyDisk) Sync(uint64) error       { m.enter("Sync"); return nil }
func (faultyDisk) Marks() ([][]byte, error)  { return nil, nil }
func (faultyDisk) Destroy() error            { return nil }

// withFaultyJournal is withJournal on four hosts, of which d has no replica.
func withFaultyJournal(t *testing.T, onDisk bool, test func(*testing.T, apiFixture, *faults), tune ...func(*host.Config)) {
	fs := new(faults)
	config := hosttest.Config{Hosts: []string{"a", "b", "c", "d"}, Configure: func(c *host.Config) {
		c.LogBytes, c.MemoryBytes = 64<<10, 2<<20
		for _, fn := range tune {
			fn(c)
		}
		c.Machines = map[string]shard.Factory{"journal": func(info shard.Info) (shard.StateMachine, error) {
			m, err := journalKind.Open(info)
			switch {
			case info.ID == healthyShard:
				return m, err
			case onDisk:
				return faultyDisk{faulty{m, fs, c.Name}}, err
			}
			return faulty{m, fs, c.Name}, err
		}}
	}}
	withJournal(t, config, func(t *testing.T, f apiFixture) {
		fs.released = make(chan struct{})
		defer fs.release()
		test(t, f, fs)
	})
}

func (f apiFixture) says(err error, words ...string) {
	f.t.Helper()
	for _, w := range words {
		if err == nil || !strings.Contains(err.Error(), w) {
			f.t.Fatalf("got %v, want the words %q", err, w)
		}
	}
}

func (f apiFixture) status(id shard.ID) shard.Status {
	f.t.Helper()
	s, err := f.Host("d").Shard(id).Status(f.within(time.Minute))
	f.ok(err)
	return s
}

func (f apiFixture) progress(id shard.ID, name string) shard.Progress {
	f.t.Helper()
	members := f.status(id).Members
	return members[slices.IndexFunc(members, func(p shard.Progress) bool { return p.Host == f.IDs(name)[0] })]
}

func TestAStuckLeaderIsReportedAndHandsOver(t *testing.T) {
	for _, method := range []string{"Apply", "Commit", "Query", "Snapshot", "WriteTo", "Sync"} {
		t.Run(method, func(t *testing.T) {
			withFaultyJournal(t, method == "Commit" || method == "Sync", func(t *testing.T, f apiFixture, fs *faults) {
				// Balancing wants this shard to be led by a.
				const id = 3
				f.ok(f.Host("a").Create(f.ctx, host.Spec{ID: id, Kind: "journal", Voters: f.IDs("a", "b", "c")}))
				time.Sleep(5 * time.Second)
				favourite := f.Leader(id)
				s, events := f.Host(favourite).Shard(id), f.Host(favourite).Events(f.ctx)
				fs.hang(method, favourite)
				var background sync.WaitGroup
				switch method {
				case "Query":
					background.Go(func() {
						if _, err := host.Bind(journalKind, s).Read(f.ctx, struct{}{}); err != nil {
							t.Errorf("a query that returned in the end gave %v", err)
						}
					})
				case "Snapshot", "WriteTo":
					sums, err := s.Checksums(f.ctx)
					f.ok(err)
					f.says(errors.Join(sums[0].Err, sums[1].Err, sums[2].Err), "stuck", method)
				case "Sync":
					_, err := host.Bind(journalKind, s).Write(f.ctx, -1)
					f.says(err, "negative")
					f.fillLog()
				}
				synctest.Wait()

				lengths := make([]int, 4)
				var writers sync.WaitGroup
				for i, name := range f.Names() {
					writers.Go(func() {
						var err error
						if lengths[i], err = host.Bind(journalKind, f.Host(name).Shard(id)).Write(f.within(10*time.Second), i); err != nil {
							t.Errorf("the write on %s: %v", name, err)
						}
					})
				}
				writers.Wait()
				if slices.Sort(lengths); !slices.Equal(lengths, []int{1, 2, 3, 4}) {
					t.Fatalf("the writes gave %v", lengths)
				}
				if e := f.first(events, id, host.ReplicaStuck); !errors.Is(e.Err, shard.ErrStuck) || !strings.Contains(e.Err.Error(), method) {
					t.Errorf("the event has %v", e.Err)
				}

				time.Sleep(5 * time.Second)
				before := f.status(id)
				time.Sleep(30 * time.Second)
				if after := f.status(id); after.Term != before.Term || f.Leader(id) == favourite || !f.progress(id, favourite).Stuck {
					t.Fatalf("the status was %+v, and is %+v", before, after)
				}
				replicas, err := f.Host(favourite).Replicas(f.ctx)
				if f.ok(err); !strings.Contains(replicas[1].StuckIn, method) {
					t.Errorf("the replica is %+v", replicas[1])
				}
				f.says(s.TransferLeadership(f.ctx, f.IDs(favourite)[0]), "stuck", "host "+favourite)
				if got, err := host.Bind(journalKind, s).Read(f.within(time.Second), struct{}{}); err != nil || len(got) != 4 {
					t.Errorf("the stuck host reads %v, %v", got, err)
				}

				events = f.Host(favourite).Events(f.ctx)
				fs.release()
				background.Wait()
				f.first(events, id, host.ReplicaRecovered)
				_, _, err = s.Leadership(f.within(10 * time.Second))
				f.ok(err)
				if got, err := host.Bind(journalKind, s).Read(f.ctx, struct{}{}); err != nil || len(got) != 4 {
					t.Errorf("the recovered host reads %v, %v", got, err)
				}
			})
		})
	}
}

// fillLog has the log collected, which syncs the state machines on disk.
func (f apiFixture) fillLog() {
	f.create(healthyShard, "journal")
	for range 40 {
		_, _ = f.Host("a").Shard(healthyShard).Write(f.ctx, make([]byte, 16<<10)) // it is logged, and then rejected
		time.Sleep(50 * time.Millisecond)
	}
}

func TestAStateMachineStuckEverywhereIsNamed(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		term := f.status(1).Term
		fs.hang("Apply", "a", "b", "c")
		_, err := f.journal("a").Write(f.within(10*time.Second), 1)
		f.fails(err, shard.ErrStuck, true)
		for _, name := range f.Names() {
			_, err := f.journal(name).Write(f.within(5*time.Second), 2)
			f.fails(err, shard.ErrStuck, false)
			f.fails(err, context.DeadlineExceeded, false)
			f.says(err, "stuck in Apply on host a, and also on hosts b and c")
			_, err = f.journal(name).Read(f.within(time.Second), struct{}{})
			f.fails(err, shard.ErrStuck, false)
		}
		if now := f.status(1).Term; now != term {
			t.Errorf("the term rose from %d to %d", term, now)
		}
		fs.release()
		f.write("d", 3)
		f.expect("b", 1, 3)
	})
}

func TestSlowStateMachinesStillAnswer(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		fs.set("Apply", func() { time.Sleep(8 * time.Second) }, "a", "b", "c")
		f.write("a", 1)
		f.write("d", 2)
		fs.set("Query", func() { time.Sleep(8 * time.Second) }, "a", "b", "c")
		f.expect("a", 1, 2)
	})
}

func TestARestoreIsStuckOnlyWhenItStopsReading(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		f.write("a", 1)
		events := f.Host("d").Events(f.ctx)
		fs.set("Restore", func() { time.Sleep(10 * time.Second) }, "d")
		began := time.Now()
		f.ok(f.Host("a").Shard(1).Change(f.ctx, shard.Change{Voters: f.IDs("a", "b", "d")}))
		for e := range events {
			if e.Kind == host.ReplicaStuck {
				t.Fatal(e.Err)
			} else if e.Kind == host.SnapshotInstalled {
				break
			}
		}
		if took := time.Since(began); took < time.Minute {
			t.Fatalf("the restore took only %v", took)
		}
		events = f.Host("c").Events(f.ctx)
		fs.hang("Restore", "c")
		f.ok(f.Host("a").Shard(1).StartChange(f.ctx, shard.Change{Voters: f.IDs("a", "b", "c")}))
		f.says(f.first(events, 1, host.ReplicaStuck).Err, "Restore")
	})
}

func TestManyStuckStateMachinesLeaveTheOthersRunning(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		const stuck = 100
		specs := []host.Spec{{ID: healthyShard, Kind: "journal", Voters: f.IDs("a")}}
		for id := range shard.ID(stuck) {
			specs = append(specs, host.Spec{ID: 2 + id, Kind: "journal", Voters: f.IDs("a")})
		}
		f.ok(f.Host("a").Create(f.ctx, specs...))
		fs.hang("Apply", "a")
		var writers sync.WaitGroup
		for id := range shard.ID(stuck) {
			writers.Go(func() {
				if _, err := host.Bind(journalKind, f.Host("a").Shard(2+id)).Write(f.ctx, 1); err != nil {
					t.Error(err)
				}
			})
		}
		time.Sleep(time.Second)
		_, err := host.Bind(journalKind, f.Host("a").Shard(healthyShard)).Write(f.within(10*time.Second), 1)
		fs.release()
		writers.Wait()
		f.ok(err)
	})
}

func TestCloseNamesAStuckStateMachine(t *testing.T) {
	fs := new(faults)
	config := hosttest.Config{Open: func(c host.Config) (*host.Host, io.Closer, error) {
		c.Machines = map[string]shard.Factory{"journal": func(info shard.Info) (shard.StateMachine, error) {
			m, err := journalKind.Open(info)
			return faulty{m, fs, c.Name}, err
		}}
		h, err := host.Open(c)
		if c.Name == "a" {
			return h, io.NopCloser(nil), err
		}
		return h, h, err
	}}
	withJournal(t, config, func(t *testing.T, f apiFixture) {
		fs.released = make(chan struct{})
		defer fs.release()
		fs.hang("Apply", "a")
		written, closed := make(chan error, 1), make(chan error, 1)
		go func() { _, err := f.journal("a").Write(f.ctx, 1); written <- err }()
		time.Sleep(time.Second)
		go func() { closed <- f.Host("a").Close() }()
		f.fails(<-written, shard.ErrClosed, true)
		f.says(<-closed, "shard 1", "stuck in Apply")
		f.expect("b", 1)
	})
}

func TestAPanicEverywhereIsNamed(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		fs.set("Apply", func() { panic("broken on purpose") }, "a", "b", "c")
		for _, name := range f.Names() {
			_, err := f.journal(name).Write(f.within(10*time.Second), 1)
			f.fails(err, shard.ErrReplicaFailed, name == "a")
			// If all three have failed, a host may find no replica that runs.
			if !errors.Is(err, shard.ErrNotFound) {
				f.fails(err, shard.ErrNoLeader, name == "a")
			}
			// One follower may never hear that the entry committed, and so not fail.
			f.says(err, "failed on hosts a", "the state machine panicked: broken on purpose")
		}
	})
}

func TestAFailedFollowerIsNotReachable(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		fs.set("Apply", func() { panic("broken on purpose") }, "c")
		waited := make(chan error, 1)
		go func() { _, _, err := f.Host("c").Shard(1).Leadership(f.ctx); waited <- err }()
		f.write("a", 1)
		f.fails(<-waited, shard.ErrReplicaFailed, false)
		_, _, err := f.Host("c").Shard(1).Leadership(f.ctx)
		f.says(err, "broken on purpose")
		for range 10 {
			time.Sleep(2 * time.Second)
			if s := f.status(1); !s.Asleep || s.OldSide.Reachable != 2 || s.NewSide.Reachable != 2 || f.progress(1, "c").Reachable {
				t.Fatalf("the status is %+v", s)
			}
		}
		f.says(f.Host("a").Shard(1).TransferLeadership(f.ctx, f.IDs("c")[0]), "failed on host c")
		fs.set("", nil)
		f.Restart("c")
		if f.expect("c", 1); !f.progress(1, "c").Reachable {
			t.Errorf("after a restart the status is %+v", f.status(1))
		}
	})
}

func TestLeadershipEndsOnARemovedShard(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, _ *faults) {
		waited := make(chan error, 2)
		for _, name := range []string{"b", "d"} {
			go func() { _, _, err := f.Host(name).Shard(1).Leadership(f.ctx); waited <- err }()
		}
		synctest.Wait()
		f.ok(f.Host("a").Remove(f.ctx, 1))
		f.fails(<-waited, shard.ErrNotFound, false)
		f.fails(<-waited, shard.ErrNotFound, false)
		_, _, err := f.Host("a").Shard(1).Leadership(f.ctx)
		f.says(err, "it was removed")
	})
}

func TestNoQuorumNamesTheMissingHosts(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, _ *faults) {
		f.Crash("b")
		f.Crash("c")
		time.Sleep(2 * time.Second)
		for _, name := range []string{"a", "d"} {
			_, writeErr := f.journal(name).Write(f.within(time.Second), 1)
			_, readErr := f.journal(name).Read(f.within(50*time.Millisecond), struct{}{})
			for _, err := range []error{writeErr, readErr} {
				for _, cause := range []error{shard.ErrNoQuorum, shard.ErrNoLeader, context.DeadlineExceeded} {
					f.fails(err, cause, false)
				}
				if want := "shard 1: no quorum: a cannot reach hosts b and c"; err.Error() != want {
					t.Errorf("%s says %q, want %q", name, err, want)
				}
			}
		}
	})
}

func TestStuckLeadersLeaveSnapshotsToOtherShards(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		a, grown := f.Host("a"), shard.Change{Voters: f.IDs("a", "b")}
		fs.hang("Snapshot", "a")
		for id := shard.ID(2); id < 12; id++ {
			f.ok(a.Create(f.ctx, host.Spec{ID: id, Kind: "journal", Voters: f.IDs("a")}))
			f.ok(a.Shard(id).StartChange(f.ctx, grown))
		}
		f.ok(a.Create(f.ctx, host.Spec{ID: healthyShard, Kind: "journal", Voters: f.IDs("a")}))
		f.ok(a.Shard(healthyShard).Change(f.within(30*time.Second), grown))
	})
}

func TestStuckStateMachinesLeaveMemoryToOtherShards(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		a, large := f.Host("a"), make([]byte, 120<<10)
		f.ok(a.Create(f.ctx, host.Spec{ID: healthyShard, Kind: "journal", Voters: f.IDs("a")}))
		for id := shard.ID(2); id < 14; id++ {
			f.create(id, "journal")
			f.lead(id, "b")
		}
		fs.hang("Apply", "a")
		for id := shard.ID(2); id < 14; id++ {
			for range 3 {
				_, err := f.Host("b").Shard(id).Write(f.ctx, large)
				f.ok(err)
			}
		}
		// More than fits in memory is written, so c must be caught up from a's disk.
		f.ok(a.Shard(healthyShard).Change(f.ctx, shard.Change{Voters: f.IDs("a"), Learners: f.IDs("c")}))
		f.Crash("c")
		for range 8 {
			_, err := a.Shard(healthyShard).Write(f.within(20*time.Second), large)
			f.ok(err)
		}
		f.Restart("c")
		time.Sleep(10 * time.Second)
		if p := f.progress(healthyShard, "c"); p.Lag > 0 {
			t.Errorf("the learner is at %+v", p)
		}
	}, func(c *host.Config) { c.LogBytes = 64 << 20 })
}

func TestChangeNamesANewcomerThatHasFailed(t *testing.T) {
	withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
		fs.set("Restore", func() { panic("broken on purpose") }, "d")
		err := f.Host("a").Shard(1).Change(f.within(10*time.Second), shard.Change{Voters: f.IDs("a", "b", "d")})
		f.fails(err, context.DeadlineExceeded, true)
		f.says(err, "the replica on d is unreachable or has failed")
	})
}

func atLevelOne(c *host.Config) { c.MaxLevel = 1 }

// At level 1 no member can say that it is stuck, so the leader finds out by trying.
func TestAStuckLeaderHandsOverAtLevelOne(t *testing.T) {
	for _, healthy := range []string{"b", "c"} {
		withFaultyJournal(t, false, func(t *testing.T, f apiFixture, fs *faults) {
			stuck := slices.DeleteFunc([]string{"a", "b", "c"}, func(name string) bool { return name == healthy })
			fs.hang("Apply", stuck...)
			_, err := f.journal("d").Write(f.within(20*time.Second), 1)
			f.ok(err)
			before := f.status(1)
			time.Sleep(time.Minute)
			f.write("d", 2)
			if after := f.status(1); after.Term != before.Term || f.Leader(1) != healthy || f.progress(1, "a").Stuck {
				t.Errorf("the status was %+v, and is %+v", before, after)
			}
			fs.hang("Apply", healthy)
			_, err = f.journal("d").Write(f.within(10*time.Second), 3)
			f.fails(err, shard.ErrStuck, true)
			if s := f.status(1); s.StuckIn != "" || f.progress(1, healthy).Stuck || strings.Contains(err.Error(), "also on") {
				t.Errorf("level 1 has told of a hang: the status is %+v, and the error %v", s, err)
			}
		}, atLevelOne)
	}
}
