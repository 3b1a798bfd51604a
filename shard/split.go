package shard

import "fmt"

// A Splitter is a state machine whose shard can be split in two. From then on it
// must refuse every command and query that names a key it has given up.
type Splitter interface {
	// Split gives up the part of the state that child.Params describes, and
	// returns what the child's Restore is to read. Like Apply it runs on every
	// replica, and must be deterministic.
	//
	// If the part was given up before, Split returns nil and no error. To refuse,
	// it changes nothing and returns a [Rejection], for a reason that will hold
	// whenever it is asked again.
	//
	// A [Durable] Splitter must be a [Reserver]. It stages the part as the child's
	// own stored state, so that the next Commit hands it over, and the child's
	// Restore or Destroy disposes of it. The snapshot then need only refer to it.
	// After a crash Split may be called again, and must return that snapshot again
	// if the child has yet to commit.
	Split(child Info) (Snapshot, error)
}

// A Reserver is a [Durable] state machine whose replicas on one host share their
// storage. A replica that has missed a split still holds its child's keys, and
// neither may write over the other.
type Reserver interface {
	// Claim describes the keys that the state machine covers now. It is short,
	// and not empty.
	Claim() []byte

	// Reserve sets a claim's keys aside for this replica, before it starts empty
	// or takes a snapshot. It reports false if another replica holds some of
	// them, and the snapshot is then sent again later. A replica holds its keys
	// until Split, Restore or Destroy has durably given them up.
	Reserve(claim []byte) bool
}

// ErrCannotSplit refuses to split a shard whose state machine is not a [Splitter].
const ErrCannotSplit = Rejection("the shard's state machine cannot be split")

type typedReserver[C, R, Q, A any] struct {
	typedDurable[C, R, Q, A]
	Reserver
}

func (m *typed[C, R, Q, A]) Split(child Info) (Snapshot, error) {
	if s, ok := m.CustomLogic.(Splitter); ok {
		return s.Split(child)
	}
	return nil, ErrCannotSplit
}

func (p plain[S, C, R, Q, A]) Split(child Info) (Snapshot, error) {
	s, ok := p.Logic.(interface{ Split(Info) (*S, error) })
	if !ok {
		return nil, ErrCannotSplit
	}
	part, err := s.Split(child)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrRejected, err)
	} else if part == nil {
		return nil, nil
	}
	return plain[S, C, R, Q, A]{state: part}.Snapshot()
}
