package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/shard"
)

// WriteBatch submits commands in order and waits for them all. The batch may be of
// any length, and is not atomic. The error is that of the first command that failed,
// and is a [shard.ErrOutcomeUnknown] unless no command took effect.
func (s Shard) WriteBatch(ctx context.Context, commands [][]byte) ([][]byte, error) {
	for i, command := range commands {
		if len(command) > shard.MaxCommandBytes {
			return nil, fmt.Errorf("command %d is %w: %d bytes, and the limit is %d", i, shard.ErrTooLarge, len(command), shard.MaxCommandBytes)
		}
	}
	b, pending := s.newBatch(), make([]*Pending, len(commands))
	for i, command := range commands {
		pending[i] = b.submit(ctx, command)
	}
	results := make([][]byte, len(commands))
	return results, awaitBatch(len(commands), func(i int) (err error) {
		results[i], err = pending[i].Wait()
		return err
	})
}

// A batch submits writes through a window, so that it never meets the bound on a
// shard's calls by itself.
type batch struct {
	shard  Shard
	room   int64
	flying []sizedWrite
}

type sizedWrite struct {
	*Pending
	size int64
}

func (s Shard) newBatch() *batch { return &batch{shard: s, room: s.host.engine.CallWindow()} }

func (b *batch) submit(ctx context.Context, command []byte) *Pending {
	size := engine.CallSize(command)
	for b.room -= size; b.room < 0 && len(b.flying) > 0; b.flying = b.flying[1:] {
		_, _ = b.flying[0].Wait() // awaitBatch collects the outcome
		b.room += b.flying[0].size
	}
	p := b.shard.Submit(ctx, command)
	b.flying = append(b.flying, sizedWrite{p, size})
	return p
}

// awaitBatch waits for each of n writes, and returns the batch's error.
func awaitBatch(n int, wait func(i int) error) (first error) {
	effect := false
	for i := range n {
		err := wait(i)
		effect = effect || err == nil || errors.Is(err, shard.ErrOutcomeUnknown)
		if err != nil && first == nil {
			first = fmt.Errorf("command %d: %w", i, err)
		}
	}
	if first != nil && effect && !errors.Is(first, shard.ErrOutcomeUnknown) {
		return fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, first)
	}
	return first
}
