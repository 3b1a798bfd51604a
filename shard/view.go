package shard

import (
	"context"
	"errors"
	"io"
)

// A Viewer is a [StateMachine] that answers its long queries from a view, beside
// Apply. Without it, a shard's writes wait for every query that came before them.
//
// The reads stay linearizable, because the host takes the view after it has applied
// all that they must see. A replica has at most one view at a time, and puts a
// bounded number of queries to it, one after another.
type Viewer interface {
	// IsLong reports whether a query should go to a view in place of Query. It is
	// called for every query, so it should look at no more than the first few bytes.
	IsLong(query []byte) bool

	// View returns the state as it is now. Like Snapshot, it should be quick, and for
	// a [Durable] it follows a Commit.
	View() (View, error)
}

// A View is a state machine's state at one instant. The host calls its methods on
// another goroutine, while any method of the state machine but Destroy and Close may run.
type View interface {
	// Query answers as the state machine's Query would have when the view was taken.
	// It may give up once ctx ends, which means that nobody waits for the answer.
	Query(ctx context.Context, query []byte) ([]byte, error)
	io.Closer
}

// A TypedViewer is [DurableLogic] that has views, by the rules of [Viewer].
type TypedViewer[Q, A any] interface {
	IsLong(query Q) bool
	View() (TypedView[Q, A], error)
}

// A TypedView is a [View] over Go types.
type TypedView[Q, A any] interface {
	Query(ctx context.Context, query Q) (A, error)
	io.Closer
}

func (m typedDurable[C, R, Q, A]) IsLong(data []byte) bool {
	viewer, ok := m.storage.(TypedViewer[Q, A])
	if !ok {
		return false
	}
	query, rejection := decodeQuery[Q](data)
	return rejection == nil && viewer.IsLong(query)
}

func (m typedDurable[C, R, Q, A]) View() (View, error) {
	viewer, ok := m.storage.(TypedViewer[Q, A])
	if !ok {
		return nil, errors.ErrUnsupported
	}
	view, err := viewer.View()
	if err != nil {
		return nil, err
	}
	return typedView[C, R, Q, A]{view, m.typed}, nil
}

type typedView[C, R, Q, A any] struct {
	TypedView[Q, A]
	machine *typed[C, R, Q, A]
}

func (v typedView[C, R, Q, A]) Query(ctx context.Context, data []byte) ([]byte, error) {
	query, rejection := decodeQuery[Q](data)
	if rejection != nil {
		return rejection, nil
	}
	answer, err := v.TypedView.Query(ctx, query)
	return encodeOutcome(answer, err, v.machine.infallible)
}
