package shardtest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"time"

	"github.com/rafthost/raft-host/internal/base/numbering"
	"github.com/rafthost/raft-host/shard"
)

// Config describes the state machine to check. Open and Command are required.
type Config struct {
	// Open opens the state machine. One on disk keeps its files in dir, which is
	// empty unless the same replica is being opened again.
	Open func(dir string) (shard.StateMachine, error)
	// Command makes a command. Draw keys from a small set, so that commands meet.
	Command func(*rand.Rand) ([]byte, error)
	// Query, if set, makes a query.
	Query func(*rand.Rand) ([]byte, error)
	// Rejected reports whether a result refuses its command. The default knows the
	// rejections of a [shard.Kind], so only a machine over raw bytes needs it.
	Rejected func(result []byte) bool
	// PowerCut, if set, is called before a [shard.Durable] machine is closed and
	// opened again. It must have the next Open of dir find only what was synced
	// by then. Without it, a Sync that does nothing goes unnoticed.
	PowerCut func(dir string)
	// Commands is the length of the history. The default is 200.
	Commands int
	// AppVersion is the last [shard.Command.AppVersion] of the history, which rises
	// evenly to it from zero.
	AppVersion uint32
	// Seed decides the commands, and how they are batched.
	Seed uint64
}

// Check returns the first breach of the contract that it finds, or nil. It looks at:
//
//   - determinism: results, answers and snapshots are the same on every copy, however
//     the commands are batched, and a query changes nothing;
//   - rejections: a command that is refused changes nothing;
//   - ownership: Apply neither changes nor keeps a command's bytes, nor reuses a result's;
//   - snapshots: a view is untouched by later commands, even while it is written;
//   - for a [shard.Viewer]: a view answers as Query did, whatever Apply and Restore do later;
//   - restore: it replaces the whole state, and the copy goes on as the original does;
//   - for a [shard.Durable]: state and marks survive together, from Sync on, until Destroy.
//
// Run it under the race detector too. It cannot see a dependence on something that
// is the same throughout one run, such as the date or the host's name.
func Check(config Config) (err error) {
	if config.Open == nil || config.Command == nil || config.Commands < 0 {
		return errors.New("shardtest: Open and Command are required, and Commands cannot be negative")
	}
	c := &checker{Config: config, rng: rand.New(rand.NewPCG(config.Seed, 0))}
	if c.dir, err = os.MkdirTemp("", "shardtest-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(c.dir)) }()
	for _, part := range []struct {
		name string
		run  func(*replica) error
	}{
		{"first run", c.record}, {"determinism", c.determinism}, {"snapshots", c.views}, {"views", c.readViews},
		{"restore", c.restore}, {"rejections", c.rejections}, {"durability", c.durability},
	} {
		if err := c.withReplica(part.run); err != nil {
			return fmt.Errorf("shardtest: %s (seed %d): %w", part.name, config.Seed, err)
		}
	}
	return nil
}

// A checker holds what the first run did, which every later one must repeat.
type checker struct {
	Config
	rng *rand.Rand
	dir string

	entries [][]shard.Command // with their results; entries[i] has index i+1
	states  []state           // states[i] follows the entry of index i
}

type state struct {
	snapshot      []byte
	query, answer []byte
	refused       bool
}

func protect(fn func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the state machine panicked: %v\n%s", p, debug.Stack())
		}
	}()
	return fn()
}

// record makes the history. It applies one command at a time.
func (c *checker) record(r *replica) error {
	now := time.Date(2001, 2, 3, 4, 5, 6, 0, time.UTC)
	total := cmp.Or(c.Commands, 200)
	for left := total; ; {
		if err := c.recordState(r); err != nil || left == 0 {
			return err
		}
		now = now.Add(time.Duration(c.rng.IntN(3)) * 700 * time.Millisecond)
		entry := make([]shard.Command, min(left, 1+c.rng.IntN(4)))
		left -= len(entry)
		version := uint32(uint64(total-left-1) * (uint64(c.AppVersion) + 1) / uint64(total))
		if left == 0 {
			version = c.AppVersion
		}
		r.index++
		for i := range entry {
			data, err := c.Command(c.rng)
			if err != nil {
				return fmt.Errorf("making a command: %w", err)
			}
			entry[i] = shard.Command{
				Index: uint64(r.index), Number: numbering.Command(uint64(r.index), i), Time: now, Data: bytes.Clone(data), AppVersion: version,
			}
			one := []shard.Command{unapplied(entry[i])}
			if err := r.Apply(one); err != nil {
				return fmt.Errorf("in Apply of %.80q: %w", data, err)
			}
			entry[i].Result = bytes.Clone(one[0].Result)
		}
		c.entries = append(c.entries, entry)
		if err := r.commit(); err != nil {
			return err
		}
	}
}

func (c *checker) recordState(r *replica) (err error) {
	var s state
	if s.snapshot, err = r.steadyImage(2); err != nil {
		return err
	}
	if c.Query != nil {
		if s.query, err = c.Query(c.rng); err != nil {
			return fmt.Errorf("making a query: %w", err)
		}
		answer, err := r.Query(bytes.Clone(s.query))
		s.answer, s.refused = bytes.Clone(answer), err != nil
		if after, err := r.image(); err != nil || !bytes.Equal(after, s.snapshot) {
			_, unsteady := r.steadyImage(200) // a small map often repeats its order by chance
			return cmp.Or(err, unsteady, fmt.Errorf("the query %.80q changed the state", s.query))
		}
	}
	c.states = append(c.states, s)
	return nil
}

func (c *checker) last() int { return len(c.entries) }

// ahead picks an index a little after the replica's.
func (c *checker) ahead(r *replica) int { return min(c.last(), r.index+1+c.rng.IntN(8)) }

func (c *checker) determinism(r *replica) error {
	err := r.compare()
	for err == nil && r.index < c.last() {
		err = r.advance(c.ahead(r))
	}
	return err
}

// views first writes each view after later commands. Only a machine that passes
// has them written during commands, where a shared map would end the process.
func (c *checker) views(r *replica) error {
	if err := c.checkViews(r, false); err != nil {
		return err
	}
	return c.withReplica(func(r *replica) error { return c.checkViews(r, true) })
}

func (c *checker) checkViews(r *replica, concurrent bool) error {
	for r.index < c.last() {
		index := r.index
		view, err := r.Snapshot()
		if err != nil {
			return fmt.Errorf("in Snapshot: %w", err)
		}
		var got []byte
		start, written := make(chan struct{}), make(chan error)
		go func() {
			<-start
			written <- protect(func() (err error) { got, err = write(view); return err })
		}()
		if concurrent {
			close(start)
		}
		err = protect(func() error { return r.advance(c.ahead(r)) })
		if !concurrent {
			close(start)
		}
		if err := errors.Join(err, <-written); err != nil {
			return err
		}
		if want := c.states[index].snapshot; !bytes.Equal(got, want) {
			return fmt.Errorf("the view of index %d was changed by later commands: %s", index, difference(got, want))
		}
	}
	return nil
}

// restore loads snapshots into a new replica and into one that holds later state.
func (c *checker) restore(r *replica) error {
	for _, index := range []int{c.last() / 2, 0, c.last() / 4} {
		if err := r.load(index); err != nil {
			return err
		}
		if err := r.advance(c.last()); err != nil {
			return fmt.Errorf("after a Restore of index %d: %w", index, err)
		}
	}
	return nil
}

func difference(got, want []byte) string {
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	from := max(0, i-20)
	return fmt.Sprintf("from byte %d it has %.60q in place of %.60q", from, got[from:], want[from:])
}
