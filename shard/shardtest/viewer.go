package shardtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

// readViews checks a [shard.Viewer]. As with snapshots, it queries a view during later
// commands only if the machine has passed with queries that follow them.
func (c *checker) readViews(r *replica) error {
	if _, ok := r.StateMachine.(shard.Viewer); !ok || c.Query == nil {
		return nil
	}
	if err := c.checkReadViews(r, false); err != nil {
		return err
	}
	return c.withReplica(func(r *replica) error { return c.checkReadViews(r, true) })
}

func (c *checker) checkReadViews(r *replica, concurrent bool) error {
	viewer, _ := r.StateMachine.(shard.Viewer)
	for r.index < c.last() {
		index, want := r.index, c.states[r.index]
		if !viewer.IsLong(bytes.Clone(want.query)) {
			if err := r.advance(index + 1); err != nil {
				return err
			}
			continue
		}
		view, err := viewer.View()
		if err != nil {
			return fmt.Errorf("in View: %w", err)
		}
		start, answered := make(chan struct{}), make(chan error)
		go func() {
			<-start
			answered <- protect(func() error { return checkAnswer(view, index, want) })
		}()
		if concurrent {
			close(start)
		}
		err = protect(func() error {
			if c.rng.IntN(4) == 0 {
				return r.load(c.ahead(r))
			}
			return r.advance(c.ahead(r))
		})
		if !concurrent {
			close(start)
		}
		if err := errors.Join(err, <-answered); err != nil {
			return err
		}
	}
	return nil
}

func checkAnswer(view shard.View, index int, want state) error {
	answer, queryErr := view.Query(context.Background(), bytes.Clone(want.query))
	if err := view.Close(); err != nil {
		return fmt.Errorf("closing a view: %w", err)
	}
	if (queryErr != nil) != want.refused || !bytes.Equal(answer, want.answer) {
		return errors.Join(fmt.Errorf("the view of index %d answers %.80q otherwise than Query did: %s", index, want.query, difference(answer, want.answer)), queryErr)
	}
	return nil
}
