package shardtest

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

func (c *checker) rejected(result []byte) bool {
	if c.Rejected != nil {
		return c.Rejected(result)
	}
	// Every kind encodes its rejections alike.
	_, err := shard.Kind[struct{}, struct{}, struct{}, struct{}]{}.DecodeResult(result)
	return errors.Is(err, shard.ErrRejected)
}

// rejections runs the history without the commands that were refused, which must
// make no difference. A snapshot before and after each of them would need a Commit
// in the middle of an entry, which a host never makes.
func (c *checker) rejections(r *replica) error {
	for _, entry := range c.entries {
		var refused [][]byte
		var err error
		for _, want := range entry {
			if c.rejected(want.Result) {
				refused = append(refused, want.Data)
			} else if err == nil {
				err = r.repeat(want)
			}
		}
		r.index++
		if err == nil {
			err = r.advance(r.index)
		}
		if err != nil && len(refused) > 0 {
			return fmt.Errorf("a command of %.80q was rejected, but changed the state: without it, %w", refused, err)
		} else if err != nil {
			return fmt.Errorf("without the commands that were rejected, %w", err)
		}
	}
	return nil
}

// repeat applies one command of the first run again.
func (r *replica) repeat(want shard.Command) error {
	one := []shard.Command{unapplied(want)}
	if err := r.Apply(one); err != nil {
		return fmt.Errorf("in Apply: %w", err)
	}
	if !bytes.Equal(one[0].Result, want.Result) {
		return fmt.Errorf("the result of %.80q differs from the first run's: %s", want.Data, difference(one[0].Result, want.Result))
	}
	return nil
}

// unapplied returns a copy of a recorded command as a host would pass it to Apply.
func unapplied(c shard.Command) shard.Command {
	c.Data, c.Result = bytes.Clone(c.Data), nil
	return c
}
