package host_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// Two builds of one application. The new one has added a discount to each line.
type (
	oldLine struct{ Price int }
	newLine struct {
		Price    int
		Discount *int
	}
	sale[L any] struct{ Lines []L }
)

func (l oldLine) amount() int { return l.Price }

func (l newLine) amount() int {
	if l.Discount == nil {
		return l.Price
	}
	return l.Price - *l.Discount
}

type till[L interface{ amount() int }] struct{ Total int }

func (t *till[L]) Apply(s sale[L], _ shard.Stamp) (int, error) {
	for _, l := range s.Lines {
		t.Total += l.amount()
	}
	return t.Total, nil
}

func (t *till[L]) Query(struct{}) (int, error) { return t.Total, nil }

var oldTill, newTill = shard.InMemory("till", &till[oldLine]{}), shard.InMemory("till", &till[newLine]{})

// A shop has a till as shard 1, on a, b and c, led by a. Host d has no replica.
// Nobody has thought of raising AppVersion.
type shop struct {
	apiFixture
	old      string // the names of the hosts that next start with the old build
	maxLevel uint32
}

func withShop(t *testing.T, s *shop, test func(*testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		s.apiFixture = apiFixture{hosttest.New(t, hosttest.Config{Hosts: []string{"a", "b", "c", "d"}, Configure: func(c *host.Config) {
			c.Machines, c.MaxLevel = map[string]shard.Factory{"till": wrapped(newTill.Open)}, s.maxLevel
			if strings.Contains(s.old, c.Name) {
				c.Machines["till"] = oldTill.Open
			}
		}}), t, ctx}
		s.create(1, "till")
		test(t)
	})
}

func (s *shop) sell(through string, discount *int) (int, error) {
	return host.Bind(newTill, s.Host(through).Shard(1)).Write(s.ctx, sale[newLine]{[]newLine{{10, discount}}})
}

func (s *shop) sells(through string, discount *int, want int) {
	s.t.Helper()
	if total, err := s.sell(through, discount); err != nil || total != want {
		s.t.Fatalf("a sale through %s gave %d, %v, want %d", through, total, err, want)
	}
}

func (s *shop) refusesDiscount(through string, discount int) {
	s.t.Helper()
	_, err := s.sell(through, &discount)
	if s.fails(err, shard.ErrUnknownField, false); !strings.Contains(err.Error(), "Lines.Discount") {
		s.t.Fatalf("%v does not name the field", err)
	}
}

func (s *shop) restart(old string, names ...string) {
	s.old = old
	for _, name := range names {
		s.Restart(name)
	}
	s.lead(1, "a")
}

func (f apiFixture) replicasAgree(id shard.ID) {
	f.t.Helper()
	f.ok(f.eventually(func() bool {
		sums, err := f.Host("a").Shard(id).Checksums(f.ctx)
		return err == nil && !slices.ContainsFunc(sums, func(c host.Checksum) bool { return c.Err != nil || c.Sum != sums[0].Sum })
	}))
}

func (f apiFixture) eventually(holds func() bool) error {
	for !holds() {
		select {
		case <-time.After(time.Second):
		case <-f.ctx.Done():
			return f.ctx.Err()
		}
	}
	return nil
}

func TestFieldThatSomeReplicaLacksIsRejectedByAll(t *testing.T) {
	for _, old := range []string{"a", "c", "bc", "abc"} {
		s := &shop{old: old}
		withShop(t, s, func(*testing.T) {
			s.refusesDiscount("d", 3)
			s.refusesDiscount("b", 0) // set, though it looks like nothing
			s.sells("d", nil, 10)
			s.replicasAgree(1)

			// The new build replays the log, and must reject those commands again.
			s.restart("", "a", "b", "c")
			s.sells("d", new(3), 17)
			total, err := host.Bind(oldTill, s.Host("d").Shard(1)).Write(s.ctx, sale[oldLine]{[]oldLine{{1}}})
			if err != nil || total != 18 {
				t.Errorf("with %s old at first, an old caller got %d, %v", old, total, err)
			}
			s.replicasAgree(1)
		})
	}
}

func TestHostsMayGoBackUntilANewFieldIsUsed(t *testing.T) {
	s := new(shop)
	withShop(t, s, func(*testing.T) {
		s.sells("a", nil, 10)
		s.restart("bc", "b", "c")
		s.replicasAgree(1)
		s.lead(1, "a") // it may have lost its quorum during the restarts
		s.refusesDiscount("a", 3)
		s.Crash("c") // the leader remembers what it knew
		s.restart("c", "b")
		s.refusesDiscount("a", 3)
		s.sells("a", nil, 20)
	})
}

func TestReplicaThatWasNeverAskedStopsAlone(t *testing.T) {
	s := &shop{old: "c"}
	withShop(t, s, func(t *testing.T) {
		s.Crash("c")
		s.sells("d", new(3), 7)
		s.Restart("c")
		s.ok(s.eventually(func() bool {
			replicas, err := s.Host("c").Replicas(s.ctx)
			return err == nil && strings.Contains(replicas[0].Failure, "Lines.Discount")
		}))
		s.sells("c", nil, 17)
		s.restart("", "c")
		s.replicasAgree(1)
	})
}

func TestLevelOneSkipsUnknownFieldsAndItsLogStillReplays(t *testing.T) {
	s := &shop{old: "abc", maxLevel: 1}
	withShop(t, s, func(*testing.T) {
		s.sells("d", new(3), 10)
		s.maxLevel = 0
		s.restart("abc", "a", "b", "c", "d")
		s.ok(s.eventually(func() bool { return s.Host("a").FinishUpgrade(s.ctx) == nil }))
		s.restart("abc", "a", "b", "c")
		s.refusesDiscount("d", 3)
		s.sells("d", nil, 20)
		s.replicasAgree(1)
	})
}

// versions keeps the version in force at each command.
type versions struct{ Seen []uint32 }

func (v *versions) Apply(_ []byte, at shard.Stamp) (uint32, error) {
	v.Seen = append(v.Seen, at.AppVersion)
	return at.AppVersion, nil
}

func (v *versions) Query(struct{}) ([]uint32, error)    { return v.Seen, nil }
func (v *versions) Split(shard.Info) (*versions, error) { return &versions{}, nil }

func TestApplySeesTheAgreedVersionOnEveryReplica(t *testing.T) {
	kind, supported := shard.InMemory("versions", &versions{}), uint32(1)
	config := hosttest.Config{
		Machines:  map[string]shard.Factory{"versions": kind.Open},
		Configure: func(c *host.Config) { c.AppVersion, c.LogBytes = supported, 64<<10 },
	}
	withJournal(t, config, func(t *testing.T, f apiFixture) {
		sees := func(through string, id shard.ID, want uint32) {
			t.Helper()
			if got, err := host.Bind(kind, f.Host(through).Shard(id)).Write(f.ctx, make([]byte, 40<<10)); err != nil || got != want {
				t.Fatalf("through %s, shard %d applied version %d, want %d: %v", through, id, got, want, err)
			}
		}
		f.create(2, "versions")
		supported = 2
		for _, name := range f.Names() {
			f.Restart(name)
			sees(name, 2, 1)
		}
		f.ok(f.eventually(func() bool { return f.Host("b").FinishUpgrade(f.ctx) == nil }))
		for _, name := range f.Names() {
			f.lead(2, name)
			sees("b", 2, 2)
			f.Restart(name)
		}
		f.ok(f.Host("a").Shard(2).Split(f.ctx, 3, nil))
		f.Add("d")
		f.ok(f.Host("a").Shard(2).Change(f.ctx, shard.Change{Voters: f.IDs("a", "b", "d")}))
		f.replicasAgree(2)
		f.replicasAgree(3)
		sees("d", 3, 2)
		if seen, err := host.Bind(kind, f.Host("d").Shard(2)).ReadStale(f.ctx, struct{}{}); err != nil || !slices.Equal(seen, []uint32{1, 1, 1, 2, 2, 2}) {
			t.Errorf("the newcomer has %v: %v", seen, err)
		}
	})
}
