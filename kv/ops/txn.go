package ops

import (
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

// A Txn is a list of operations on any keys. They run in order, at one instant, if every
// guard holds. Keys of several slots need a cluster at level 2, and cost more than those of one.
type Txn struct {
	// Guards are tested first. If one fails, the error is a [GuardError].
	Guards []Guard
	// Ops each see what those before them did.
	Ops []Op
	// Partial lets the other Ops take effect when one fails, and puts the
	// failure in its Result. Otherwise a failure refuses the transaction.
	Partial bool
	// Consistency is for a transaction that only reads.
	Consistency Consistency
	// ID, unless zero, makes the caller's own retries take effect once and get
	// the first outcome, even if that was a refusal.
	ID shard.RequestID
	// SinceShard is the shard whose index ID.Since is, and is needed with it. After
	// a split the key may be in another, where zero is used in its place.
	SinceShard shard.ID
	// Turn, unless zero, is from the Outcome of an [InTurn] read. The transaction takes that place in
	// the queues for its keys, and unless it is refused or is itself InTurn, gives it up.
	Turn uint64
}

// A Consistency is how a read is served.
type Consistency uint8

const (
	// Linearizable reads see every write that ended before they began.
	Linearizable Consistency = iota
	// Stale reads use the nearest replica as it is, and need no quorum. Keys of
	// several slots are then not read at one instant.
	Stale
	// Ordered reads go through the log as writes do, so they also keep their
	// place among the writes of a pipeline.
	Ordered
	// InTurn reads are linearizable, and for a caller that will write the keys unless they change.
	// They wait in the keys' queues as a write would, and keep their place for about an election timeout,
	// so that younger writes wait. They need level 2, and have no guards and at most half of [MaxOps].
	InTurn
)

// A Test is what a [Guard] checks. The numbers never change.
type Test uint8

const (
	// HasVersion holds when the key's version is N. An absent key's is zero.
	HasVersion Test = iota
	// Exists holds when the key exists.
	Exists
	// Unchanged holds when the key has not changed since [Watch] gave the token
	// N. If the key was absent, it may also fail because another key of the slot
	// was deleted or given an expiry, or because the store was flushed.
	Unchanged
)

// A Guard is a test that a key must pass. With only a Key, the key must be absent.
type Guard struct {
	// Key is the key.
	Key []byte
	// Test is the test.
	Test Test
	// N is as the Test says.
	N uint64
}

// An Outcome is the answer to a [Txn].
type Outcome struct {
	// Results has one for each Op. It is empty after an error.
	Results []Result
	// Time is when the transaction ran, in Unix milliseconds.
	Time int64
	// Shard is where it ran, or has its first key. Index, unless zero, is a committed index of that
	// shard, for a later RequestID.Since. Both are set with a Refusal too.
	Shard shard.ID
	Index uint64
	// Turn names the place that an [InTurn] read has kept.
	Turn uint64
}

// Writes reports whether any Op can change a key.
func (t *Txn) Writes() bool {
	for i := range t.Ops {
		if t.Ops[i].Kind.Writes() {
			return true
		}
	}
	return false
}

// Check is [Txn.FirstSlot] for a transaction that must stay in one slot, or else is an [ErrCrossSlot].
func (t *Txn) Check() (slot int, err error) {
	slot, several, err := t.FirstSlot()
	if several {
		return 0, ErrCrossSlot
	}
	return slot, err
}

// FirstSlot returns the slot of the transaction's first key, and whether it has keys of others too.
// An error is the [Refusal] that the store would give it whatever its keys hold.
func (t *Txn) FirstSlot() (slot int, several bool, err error) {
	keys := slotSet{first: -1}
	if err := t.check(&keys); err != nil {
		return 0, false, err
	}
	return keys.first, keys.several, nil
}

func (t *Txn) check(keys *slotSet) error {
	switch n := len(t.Guards) + len(t.Ops); {
	case n == 0:
		return fmt.Errorf("%w: the transaction is empty", ErrInvalid)
	case n > MaxOps:
		return fmt.Errorf("%w: it has %d guards and operations, and the limit is %d", ErrTxnTooLarge, n, MaxOps)
	case t.Consistency > InTurn:
		return fmt.Errorf("%w: unknown consistency %d", ErrInvalid, t.Consistency)
	case t.Consistency == Stale && t.Writes():
		return fmt.Errorf("%w: a write cannot be stale", ErrInvalid)
	case t.Consistency == InTurn && (t.Writes() || len(t.Guards) > 0 || 2*n > MaxOps):
		return fmt.Errorf("%w: a read in turn has no writes, no guards and at most %d operations", ErrInvalid, MaxOps/2)
	case t.Consistency == Stale && t.Turn != 0:
		return fmt.Errorf("%w: a stale read takes no turn", ErrInvalid)
	case t.ID.Since != 0 && t.SinceShard == 0:
		return fmt.Errorf("%w: a request's since needs the shard that gave it", ErrInvalid)
	}
	for _, g := range t.Guards {
		if g.Test > Unchanged {
			return fmt.Errorf("%w: unknown test %d", ErrInvalid, g.Test)
		}
		if err := keys.add(g.Key); err != nil {
			return err
		}
	}
	for i := range t.Ops {
		o := &t.Ops[i]
		err := o.check()
		if err == nil {
			err = keys.add(o.Key)
		}
		if err == nil && o.Kind == Copy {
			err = keys.add(o.Value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type slotSet struct {
	first   int
	several bool
}

func (s *slotSet) add(key []byte) error {
	switch {
	case len(key) > MaxKeyBytes:
		return fmt.Errorf("%w: it has %d bytes", ErrKeyTooLarge, len(key))
	case s.first < 0:
		s.first = Slot(key)
	case !s.several:
		s.several = Slot(key) != s.first
	}
	return nil
}

func (o *Op) check() error {
	switch {
	case o.Kind < Get || o.Kind > Watch && o.Kind < Put || o.Kind > Renew:
		return fmt.Errorf("%w: unknown kind of operation %d", ErrInvalid, o.Kind)
	case o.If >= IfChained<<1:
		return fmt.Errorf("%w: unknown condition %#x", ErrInvalid, uint8(o.If))
	case o.Expiry.Mode > Absolute:
		return fmt.Errorf("%w: unknown mode of expiry %d", ErrInvalid, o.Expiry.Mode)
	case o.Expiry.Mode > Keep && o.Kind != Put && o.Kind != Expire && o.Kind != Renew:
		return fmt.Errorf("%w: only Put, Expire and Renew take an expiry", ErrInvalid)
	case (o.Kind == SetRange || o.Kind == SetBit || o.Kind == ClearBit) && o.N < 0:
		return fmt.Errorf("%w: the offset is negative", ErrInvalid)
	case len(o.Value) > MaxValueBytes:
		return fmt.Errorf("%w: it has %d bytes", ErrValueTooLarge, len(o.Value))
	}
	return nil
}
