package shardtest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"testing/iotest"

	"github.com/rafthost/raft-host/shard"
)

// A replica is one copy of the state machine, driven as a host drives it.
type replica struct {
	shard.StateMachine // nil while closed
	durable            shard.Durable
	checker            *checker
	dir                string
	index              int

	commits []commit // the first is the empty state
	// lent are the results and answers that a host would still hold.
	lent []loan
}

type loan struct{ got, want []byte }

// A commit is what a durable machine may be found holding.
type commit struct {
	index int
	marks map[uint32]string
}

func (c *checker) withReplica(use func(*replica) error) error {
	dir, err := os.MkdirTemp(c.dir, "")
	if err != nil {
		return err
	}
	r := &replica{checker: c, dir: dir, commits: []commit{{marks: map[uint32]string{}}}}
	err = protect(func() error {
		if err := r.open(); err != nil {
			return err
		}
		return use(r)
	})
	return errors.Join(err, protect(r.close))
}

func (r *replica) open() error {
	m, err := r.checker.Open(r.dir)
	if err != nil {
		return fmt.Errorf("in Open: %w", err)
	}
	r.StateMachine = m
	r.durable, _ = m.(shard.Durable)
	return nil
}

func (r *replica) close() error {
	closer, ok := r.StateMachine.(io.Closer)
	if r.StateMachine = nil; !ok {
		return nil
	}
	return closer.Close()
}

// commit gives each mark different data, so that the marks tell which commits survived.
func (r *replica) commit() error {
	if r.durable == nil {
		return nil
	}
	slot, data := r.checker.rng.Uint32N(4), fmt.Sprint("mark ", r.checker.rng.Uint64())
	marks := maps.Clone(r.commits[len(r.commits)-1].marks)
	marks[slot] = data
	r.commits = append(r.commits, commit{r.index, marks})
	mark := shard.Mark{Index: uint64(r.index), Slot: slot, Data: []byte(data)}
	defer clear(mark.Data)
	if err := r.durable.Commit(mark); err != nil {
		return fmt.Errorf("in Commit: %w", err)
	}
	return nil
}

// stage applies the entries up to an index, in batches of any size.
func (r *replica) stage(index int) error {
	for r.index < index {
		var want, batch []shard.Command
		for end := min(index, r.index+1+r.checker.rng.IntN(4)); r.index < end; r.index++ {
			want = append(want, r.checker.entries[r.index]...)
		}
		for _, c := range want {
			batch = append(batch, unapplied(c))
		}
		if err := r.Apply(batch); err != nil {
			return fmt.Errorf("in Apply: %w", err)
		}
		for i, c := range batch {
			if !bytes.Equal(c.Data, want[i].Data) {
				return fmt.Errorf("the machine changed the bytes of the command %.80q", want[i].Data)
			}
		}
		for _, c := range batch {
			for i := range c.Data {
				c.Data[i] ^= 0xff // shows up in whatever has kept them
			}
		}
		for i, c := range batch {
			if !bytes.Equal(c.Result, want[i].Result) {
				return fmt.Errorf("the result of %.80q at index %d differs from the first run's: %s", want[i].Data, c.Index, difference(c.Result, want[i].Result))
			}
			r.lent = append(r.lent, loan{c.Result, want[i].Result})
		}
	}
	return nil
}

func (r *replica) advance(index int) error {
	if err := r.stage(index); err != nil {
		return err
	}
	if err := r.commit(); err != nil {
		return err
	}
	return r.compare()
}

// compare holds the replica to the first run's state at its index.
func (r *replica) compare() error {
	want := r.checker.states[r.index]
	got, err := r.image()
	if err != nil {
		return err
	}
	if !bytes.Equal(got, want.snapshot) {
		return fmt.Errorf("the state at index %d differs from the first run's: %s", r.index, difference(got, want.snapshot))
	}
	if r.checker.Query != nil {
		answer, err := r.Query(bytes.Clone(want.query))
		if (err != nil) != want.refused || !bytes.Equal(answer, want.answer) {
			return errors.Join(fmt.Errorf("the answer to %.80q at index %d differs from the first run's: %s", want.query, r.index, difference(answer, want.answer)), err)
		}
		r.lent = append(r.lent, loan{answer, want.answer})
	}
	for _, l := range r.lent {
		if !bytes.Equal(l.got, l.want) {
			return fmt.Errorf("the result or answer %.80q was changed after it was returned", l.want)
		}
	}
	return nil
}

func (r *replica) load(index int) error {
	// A snapshot arrives in pieces, so one Read may not fill its buffer.
	if err := r.Restore(iotest.HalfReader(bytes.NewReader(r.checker.states[index].snapshot))); err != nil {
		return fmt.Errorf("in Restore of index %d: %w", index, err)
	}
	r.index = index
	if err := r.advance(index); err != nil {
		return fmt.Errorf("just after Restore: %w", err)
	}
	return nil
}

func (r *replica) image() ([]byte, error) {
	view, err := r.Snapshot()
	if err != nil {
		return nil, fmt.Errorf("in Snapshot: %w", err)
	}
	return write(view)
}

func (r *replica) steadyImage(tries int) ([]byte, error) {
	first, err := r.image()
	for ; err == nil && tries > 1; tries-- {
		var again []byte
		if again, err = r.image(); err == nil && !bytes.Equal(again, first) {
			err = errors.New("two snapshots of one state differ: is a map written in its own order?")
		}
	}
	return first, err
}

func write(view shard.Snapshot) ([]byte, error) {
	var b bytes.Buffer
	_, err := view.WriteTo(&b)
	if err := cmp.Or(err, view.Close()); err != nil {
		return nil, fmt.Errorf("writing a snapshot: %w", err)
	}
	return b.Bytes(), nil
}
