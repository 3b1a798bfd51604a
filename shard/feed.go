package shard

// An Emitter is a [StateMachine] or a [Logic] that emits events as it applies commands,
// for callers on any host to watch. See package feed.
type Emitter interface {
	// Feed returns the history that is part of the state.
	Feed() Feed
}

// A Feed is a replica's history of events, as its host uses it. A feed.History is one, and a
// feed.Log does most of the work of one on disk. The host calls its methods as it does those
// of the state machine: never two at once.
type Feed interface {
	// ApplyFeed reports whether a command is the host's own to the feed, and if so applies it.
	// A [Kind] calls it for its logic. A StateMachine over raw bytes must offer it each
	// command that it does not know.
	ApplyFeed(command []byte, at Stamp) (ok bool, err error)

	// QueryFeed answers one of the host's own queries.
	QueryFeed(query []byte) ([]byte, error)

	// TakeFeed returns, if it is wanted, what the history has gained since the last call. For
	// a [Durable] the call follows a Commit.
	TakeFeed(wanted bool) []byte
}

// Feed returns nil unless the logic has one.
func (m *typed[C, R, Q, A]) Feed() Feed {
	if e, ok := m.CustomLogic.(Emitter); ok {
		return e.Feed()
	}
	return nil
}

func (p plain[S, C, R, Q, A]) Feed() Feed {
	if e, ok := p.Logic.(Emitter); ok {
		return e.Feed()
	}
	return nil
}

// applyToFeed is given a command that the logic cannot decode, and has its rejection as its
// result unless the feed takes it.
func (m *typed[C, R, Q, A]) applyToFeed(c *Command, rejection error) (err error) {
	taken := false
	if feed := m.Feed(); feed != nil {
		taken, err = feed.ApplyFeed(c.Data, m.stampOf(c))
	}
	if !taken {
		c.Result = encodeRejection(rejection)
	}
	return err
}
