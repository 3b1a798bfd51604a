package shardtest

import (
	"fmt"
	"maps"
	"slices"
	"sync"
)

func (c *checker) durability(r *replica) error {
	if r.durable == nil {
		return nil
	}
	if err := r.identify(0); err != nil {
		return fmt.Errorf("when new: %w", err)
	}
	for round := 0; round < 3 || r.index < c.last()/2; round++ {
		if err := c.restart(r, round == 1, round%3 == 2); err != nil {
			return err
		}
	}
	if err := r.advance(c.last()); err != nil {
		return err
	}
	if err := r.durable.Sync(uint64(r.index)); err != nil {
		return fmt.Errorf("in Sync: %w", err)
	}
	if err := r.durable.Destroy(); err != nil {
		return fmt.Errorf("in Destroy: %w", err)
	}
	r.commits = r.commits[:1]
	if err := r.reopen(0); err != nil {
		return fmt.Errorf("after Destroy: %w", err)
	}
	return nil
}

// restart leaves a commit that is synced, one that may not be, and staged
// commands, and opens the replica again. With overlap, Sync runs during the second commit.
func (c *checker) restart(r *replica, fromSnapshot, overlap bool) error {
	step := r.advance
	if fromSnapshot {
		step = r.load
	}
	if err := step(c.ahead(r)); err != nil {
		return err
	}
	durable, index := r.durable, uint64(r.index)
	synced, syncErr := len(r.commits)-1, make(chan error, 1)
	go func() { syncErr <- protect(func() error { return durable.Sync(index) }) }()
	wait := sync.OnceValue(func() error { return <-syncErr })
	if !overlap {
		_ = wait() // its error is read below
	}
	err := protect(func() error { return r.advance(c.ahead(r)) })
	if err := wait(); err != nil {
		return fmt.Errorf("in Sync: %w", err)
	}
	if err != nil {
		return err
	}
	if err := r.stage(c.ahead(r)); err != nil {
		return err
	}
	if err := r.reopen(synced); err != nil {
		return fmt.Errorf("after a restart: %w", err)
	}
	return nil
}

func (r *replica) reopen(synced int) error {
	if r.checker.PowerCut != nil {
		r.checker.PowerCut(r.dir)
	}
	if err := r.close(); err != nil {
		return fmt.Errorf("in Close: %w", err)
	}
	if err := r.open(); err != nil {
		return err
	}
	return r.identify(synced)
}

// identify finds by the marks which commit the replica holds, which must not be
// before the synced one, and compares its state with that commit's.
func (r *replica) identify(synced int) error {
	stored, err := r.durable.Marks()
	if err != nil {
		return fmt.Errorf("in Marks: %w", err)
	}
	var got []string
	for _, mark := range stored {
		got = append(got, string(mark))
	}
	slices.Sort(got)
	i := slices.IndexFunc(r.commits, func(c commit) bool { return slices.Equal(got, slices.Sorted(maps.Values(c.marks))) })
	if i < 0 {
		return fmt.Errorf("the marks %.40q are not those of any commit: each slot must hold the last Data committed to it", got)
	}
	if i < synced {
		return fmt.Errorf("the commit of index %d was synced and is lost", r.commits[synced].index)
	}
	r.commits, r.index = r.commits[:i+1], r.commits[i].index
	if err := r.compare(); err != nil {
		return fmt.Errorf("the state does not go with the marks: %w", err)
	}
	return nil
}
