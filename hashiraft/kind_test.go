package hashiraft_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/raft"

	"github.com/rafthost/raft-host/hashiraft"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/shard/shardtest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func kindOf(fsm func() raft.FSM) shard.Kind[[]byte, uint64, int, int] {
	open := func(shard.Info) (raft.FSM, error) { return fsm(), nil }
	return hashiraft.NewKind("fsm", open, hashiraft.As[uint64], func(raft.FSM, int) (int, error) { return 0, nil })
}

func machineOf(t *testing.T, fsm raft.FSM) shard.StateMachine {
	m, err := kindOf(func() raft.FSM { return fsm }).Open(shard.Info{ID: 1})
	must(t, err)
	return m
}

// A batchingStore works only through ApplyBatch, which is all that hashicorp/raft would call.
type batchingStore struct {
	*Store
	sizes  []int
	lost   int // how many responses it leaves out
	closed bool
}

func (b *batchingStore) Apply(*raft.Log) any { panic("Apply was called") }

func (b *batchingStore) ApplyBatch(logs []*raft.Log) (responses []any) {
	b.sizes = append(b.sizes, len(logs))
	for _, log := range logs[b.lost:] {
		responses = append(responses, b.Store.Apply(log))
	}
	return responses
}

func (b *batchingStore) Close() error {
	b.closed = true
	return nil
}

// A keepingStore keeps the last log's bytes, as hashicorp/raft allows, and puts them in its snapshots.
type keepingStore struct {
	*Store
	last []byte
}

func (k *keepingStore) Apply(log *raft.Log) any {
	k.last = log.Data
	return nil
}

func (k *keepingStore) Snapshot() (raft.FSMSnapshot, error) {
	last := k.last
	return persistFunc(func(sink raft.SnapshotSink) error {
		_, err := sink.Write(last)
		return err
	}), nil
}

func (k *keepingStore) Restore(r io.ReadCloser) (err error) {
	k.last, err = io.ReadAll(r)
	return err
}

type persistFunc func(raft.SnapshotSink) error

func (p persistFunc) Persist(sink raft.SnapshotSink) error { return p(sink) }
func (persistFunc) Release()                               {}

func TestAnFSMKeepsTheContractOfAStateMachine(t *testing.T) {
	for name, fsm := range map[string]func() raft.FSM{
		"plain":    func() raft.FSM { return NewStore() },
		"batching": func() raft.FSM { return &batchingStore{Store: NewStore()} },
		"keeping":  func() raft.FSM { return &keepingStore{} },
	} {
		t.Run(name, func(t *testing.T) {
			must(t, shardtest.Check(shardtest.Config{
				Open: func(string) (shard.StateMachine, error) { return kindOf(fsm).Open(shard.Info{ID: 1}) },
				Command: func(r *rand.Rand) ([]byte, error) {
					return kind.EncodeCommand(Set{Key: string(rune('0' + r.IntN(70))), Value: "v"}.Encode())
				},
			}))
		})
	}
}

func TestBatchesAreNoLargerThanHashicorpRaftMakesThem(t *testing.T) {
	fsm := &batchingStore{Store: NewStore()}
	m, commands := machineOf(t, fsm), make([]shard.Command, 2500)
	for i := range commands {
		data, err := kind.EncodeCommand(Set{Key: "k", IfIndex: uint64(i)}.Encode())
		must(t, err)
		commands[i] = shard.Command{Number: uint64(i + 1), Data: data}
	}
	must(t, m.Apply(commands))
	for _, c := range commands {
		if got, err := kind.DecodeResult(c.Result); err != nil || got != c.Number {
			t.Fatalf("command %d gave %d: %v", c.Number, got, err)
		}
	}
	if !slices.Equal(fsm.sizes, []int{1024, 1024, 452}) {
		t.Errorf("the batches had the sizes %v", fsm.sizes)
	}
	fsm.lost = 1
	if err := m.Apply(commands[:3]); err == nil || !strings.Contains(err.Error(), "2 responses to 3 logs") {
		t.Errorf("a missing response gave %v", err)
	}
	if must(t, m.(io.Closer).Close()); !fsm.closed {
		t.Error("the FSM was not closed")
	}
}

type persistingStore struct {
	*Store
	persistFunc
	released bool
}

func (p *persistingStore) Snapshot() (raft.FSMSnapshot, error) { return p, nil }
func (p *persistingStore) Release()                            { p.released = true }

func TestASnapshotCountsOnlyIfItWasPersisted(t *testing.T) {
	for name, c := range map[string]struct {
		persist persistFunc
		ok      bool
	}{
		"failed":                 {func(raft.SnapshotSink) error { return io.ErrShortWrite }, false},
		"cancelled":              {func(s raft.SnapshotSink) error { return errors.Join(s.Cancel(), s.Close()) }, false},
		"cancelled after closed": {func(s raft.SnapshotSink) error { return errors.Join(s.Close(), s.Cancel()) }, true},
	} {
		fsm := &persistingStore{persistFunc: c.persist}
		snapshot, err := machineOf(t, fsm).Snapshot()
		must(t, err)
		_, err = snapshot.WriteTo(io.Discard)
		if must(t, snapshot.Close()); (err == nil) != c.ok || !fsm.released {
			t.Errorf("%s: released is %v, after %v", name, fsm.released, err)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	if _, err := hashiraft.As[uint64]("7"); !errors.Is(err, hashiraft.ErrResponseType) || !strings.Contains(err.Error(), "string in place of uint64") {
		t.Errorf("a response of another type gave %v", err)
	}
	if _, err := hashiraft.NewKind[*Store, int, string, Item]("nil", openStore, nil, nil).Open(shard.Info{ID: 1}); err == nil {
		t.Error("a kind without its functions was opened")
	}
}
