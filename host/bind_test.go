package host_test

import (
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// diaryKind has the journal's types, so only its name tells them apart.
var diaryKind = shard.InMemory("diary", &journal{})

// hidden hides every method but those of a StateMachine.
type hidden struct{ shard.StateMachine }

func wrapped(open shard.Factory) shard.Factory {
	return func(info shard.Info) (shard.StateMachine, error) {
		m, err := open(info)
		return hidden{m}, err
	}
}

// anonymous makes a replica that, like one of the first release, cannot name its Kind.
func anonymous(open shard.Factory) shard.Factory {
	return func(shard.Info) (shard.StateMachine, error) { return open(shard.Info{}) }
}

// touchy is no typed machine, and panics at what it does not expect.
type touchy struct{ shard.StateMachine }

func (touchy) Apply([]shard.Command) error  { panic("an unexpected command") }
func (touchy) Query([]byte) ([]byte, error) { panic("an unexpected query") }

func TestWrongKindIsRefusedAndAnotherNameIsNot(t *testing.T) {
	config := hosttest.Config{Hosts: []string{"a", "b", "c", "d"}, Machines: map[string]shard.Factory{
		"alias": journalKind.Open, "wrapped": wrapped(journalKind.Open), "anonymous": anonymous(journalKind.Open),
		"diary": anonymous(diaryKind.Open), "raw": func(shard.Info) (shard.StateMachine, error) { return touchy{}, nil },
	}}
	withJournal(t, config, func(t *testing.T, f apiFixture) {
		refused := func(s host.Typed[int, int, struct{}, []int], kind string) {
			t.Helper()
			_, submitted := s.Submit(f.ctx, 9).Wait()
			_, once := s.SubmitOnce(f.ctx, shard.RequestID{Client: 1, Seq: 1}, 9).Wait()
			_, batch := s.WriteBatch(f.ctx, []int{9, 9})
			_, read := s.Read(f.ctx, struct{}{})
			_, stale := s.ReadStale(f.ctx, struct{}{})
			for _, err := range []error{submitted, once, batch, read, stale} {
				if f.fails(err, shard.ErrUndecodable, false); !strings.Contains(err.Error(), `of kind "`+kind+`"`) {
					t.Errorf("%v does not name the kind %s", err, kind)
				}
			}
		}
		for i, kind := range []string{"journal", "alias", "wrapped", "anonymous", "diary", "raw"} {
			id := shard.ID(i + 2)
			f.create(id, kind)
			for n, name := range []string{"d", "b", "a"} { // no replica, a follower, the leader
				s := f.Host(name).Shard(id)
				if kind == "diary" || kind == "raw" {
					refused(host.Bind(journalKind, s), kind)
					continue
				}
				if kind != "anonymous" {
					refused(host.Bind(diaryKind, s), kind)
				}
				if length, err := host.Bind(journalKind, s).Write(f.ctx, 1); err != nil || length != n+1 {
					t.Errorf("a write to %s through %s gave %d, %v", kind, name, length, err)
				}
			}
			if status, err := f.Host("a").Shard(id).Status(f.ctx); err != nil || status.Failure != "" || f.Leader(id) != "a" {
				t.Errorf("the shard of kind %s is %+v: %v", kind, status, err)
			}
		}
	})
}

func TestWritesKeepTheirOrderWhileTheKindIsLearned(t *testing.T) {
	withJournal(t, hosttest.Config{Hosts: []string{"a", "b", "c", "d"}}, func(t *testing.T, f apiFixture) {
		f.Crash("a")
		s := f.Host("d").Shard(1)
		var want []int
		var wrong, right []host.Future[int]
		for n := range 100 {
			want, right = append(want, n), append(right, f.journal("d").Submit(f.ctx, n))
			wrong = append(wrong, host.Bind(diaryKind, s).Submit(f.ctx, 1000))
		}
		for i := range right {
			_, err := right[i].Wait()
			f.ok(err)
			_, err = wrong[i].Wait()
			f.fails(err, shard.ErrUndecodable, false)
		}
		f.expect("d", want...)
	})
}

func TestStaleReadChecksTheKindWithoutAQuorum(t *testing.T) {
	withJournal(t, hosttest.Config{Hosts: []string{"a", "b", "c", "d"}}, func(t *testing.T, f apiFixture) {
		f.Crash("a")
		f.Crash("b")
		_, err := host.Bind(diaryKind, f.Host("d").Shard(1)).ReadStale(f.within(time.Minute), struct{}{})
		f.fails(err, shard.ErrUndecodable, false)
		_, err = f.journal("d").ReadStale(f.within(time.Minute), struct{}{})
		f.ok(err)
	})
}
