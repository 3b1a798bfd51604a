package replica

import (
	"errors"

	"github.com/rafthost/raft-host/shard"
)

// feed returns nil unless the state machine is open and emits events.
func (m *Machine) feed() shard.Feed {
	if e, ok := m.state.(shard.Emitter); ok {
		return e.Feed()
	}
	return nil
}

// publish hands the host the events that the state machine has emitted. Nothing may be staged.
func (m *Machine) publish() {
	if _, emits := m.state.(shard.Emitter); !emits {
		return
	}
	m.guard(func() error {
		if feed := m.feed(); feed != nil && m.shared.Publish != nil {
			m.shared.Publish(m.info.ID, feed)
		} else if feed != nil {
			feed.TakeFeed(false)
		}
		return nil
	})
}

func (m *Machine) answerFeedQuery(query []byte) ([]byte, error) {
	if feed := m.feed(); feed != nil {
		return feed.QueryFeed(query)
	}
	return nil, errors.New("the state machine has no feed")
}
