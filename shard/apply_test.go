package shard_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/shard"
)

// numbered answers each command with its number. Its state holds a T.
type numbered[T any] struct{ Kept T }

func (*numbered[T]) Apply(_ int, at shard.Stamp) (uint64, error) { return at.Number, nil }
func (*numbered[T]) Query(struct{}) (int, error)                 { return 0, nil }

// applyAll runs commands that are numbered from 1. Zero stands for bytes that are no command.
func applyAll(t *testing.T, kind shard.Kind[int, uint64, struct{}, int], values ...int) (results []uint64, errs []error, fault error) {
	m, err := kind.Open(shard.Info{ID: 1})
	if err != nil {
		t.Fatal(err)
	}
	commands := make([]shard.Command, len(values))
	for i, v := range values {
		if commands[i] = (shard.Command{Number: uint64(i + 1), Data: []byte{0xc1}}); v != 0 {
			if commands[i].Data, err = kind.EncodeCommand(v); err != nil {
				t.Fatal(err)
			}
		}
	}
	fault = m.Apply(commands)
	for _, c := range commands {
		result, err := kind.DecodeResult(c.Result)
		results, errs = append(results, result), append(errs, err)
	}
	return results, errs, fault
}

func TestAStateThatHoldsAStampIsGivenNoNumber(t *testing.T) {
	type tree struct{ Children []tree }
	type since shard.Stamp
	for name, c := range map[string]struct {
		kind shard.Kind[int, uint64, struct{}, int]
		want uint64
	}{
		"none":    {shard.InMemory("a", &numbered[tree]{}), 1},
		"a field": {shard.InMemory("b", &numbered[shard.Stamp]{}), 0},
		"deep":    {shard.InMemory("c", &numbered[map[string][]*since]{}), 0},
	} {
		if got, _, err := applyAll(t, c.kind, 7); err != nil || got[0] != c.want {
			t.Errorf("%s: the number is %d, want %d: %v", name, got[0], c.want, err)
		}
	}
}

func TestAnEncodedStampIsAsTheFirstReleaseWroteIt(t *testing.T) {
	kind := shard.InMemory("stamps", &cell[shard.Stamp]{})
	for _, encode := range []func(shard.Stamp) ([]byte, error){
		kind.EncodeCommand, func(s shard.Stamp) ([]byte, error) { return json.Marshal(s) },
	} {
		if got, err := encode(shard.Stamp{Index: 1, Number: 2}); err != nil || bytes.Contains(got, []byte("Number")) {
			t.Errorf("%q: %v", got, err)
		}
	}
}

// A batcher multiplies each command by its number, and gives -1 its failure.
type batcher struct {
	numbered[int]
	failure error
	lost    int // how many results it leaves out
}

func (*batcher) Snapshot() (shard.Snapshot, error) { return nil, errors.ErrUnsupported }
func (*batcher) Restore(io.Reader) error           { return errors.ErrUnsupported }

func (b *batcher) ApplyBatch(commands []int, at []shard.Stamp) ([]uint64, []error) {
	results, errs := make([]uint64, len(commands)), make([]error, len(commands))
	for i, c := range commands {
		if results[i] = uint64(c) * at[i].Number; c == -1 {
			errs[i] = b.failure
		}
	}
	return results[b.lost:], errs
}

func TestABatcherGetsTheCommandsThatCanBeDecoded(t *testing.T) {
	const errNo = shard.Rejection("no")
	b := &batcher{failure: errNo}
	kind := shard.Custom("batcher", func(shard.Info) (*batcher, error) { return b, nil })
	results, errs, err := applyAll(t, kind, 10, 0, -1, 10)
	if err != nil || !slices.Equal(results, []uint64{10, 0, 0, 40}) || !errors.Is(errs[1], shard.ErrUndecodable) || !errors.Is(errs[2], errNo) {
		t.Errorf("got %v and %v: %v", results, errs, err)
	}
	b.failure = io.ErrShortWrite
	if _, _, err := applyAll(t, kind, 10, -1); !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("a fault gave %v", err)
	}
	b.lost = 1
	if _, _, err := applyAll(t, kind, 10, 10); err == nil {
		t.Error("a missing result did not stop the replica")
	}
}
