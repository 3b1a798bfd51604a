package raft

import "bytes"

// A commitment is an entry, and the term in which it was first seen committed.
type commitment struct {
	Entry
	in uint64
}

// check runs after every step of every replica.
func (h *testHost) check() {
	c, n := h.c, h.node
	if n.Fault() != nil {
		c.fatalf("%v stopped: %v", h, n.Fault())
	}
	if !n.Status().Asleep && len(h.sleepsOn) > 0 {
		c.fatalf("%v is awake, and still counted asleep: %v", h, h.sleepsOn)
	}
	config := n.log.configs[0]
	if config.Index > n.log.Evicted() {
		c.fatalf("%v has a snapshot at %d with the configuration from %d", h, n.log.Evicted(), config.Index)
	}
	for _, e := range n.log.Entries(n.log.Evicted(), n.log.Last()) {
		if e.Kind == EntryConfig {
			config = e.Config
		}
		if e.Index <= n.log.Commit() {
			h.checkCommitted(e)
		}
	}
	if n.log.Config() != config {
		c.fatalf("%v obeys %s, but its newest configuration is %s", h, describeConfig(n.log.Config()), describeConfig(config))
	}
	if n.Status().Leading {
		h.checkLeader()
	}
}

func (h *testHost) checkCommitted(e Entry) {
	c := h.c
	if first, ok := c.committed[e.Index]; !ok {
		c.committed[e.Index], c.highest = commitment{e, h.node.Status().Term}, max(c.highest, e.Index)
	} else if first.Term != e.Term || first.Kind != e.Kind || first.Config != e.Config || !bytes.Equal(first.Data, e.Data) {
		c.fatalf("%v commits %+v in the place of %+v", h, e, first.Entry)
	}
}

func (h *testHost) checkLeader() {
	c, n := h.c, h.node
	if first, ok := c.leaders[n.Status().Term]; ok && first != n.Status().Self {
		c.fatalf("%v and %s both lead term %d", h, nameOf(first.Host), n.Status().Term)
	}
	c.leaders[n.Status().Term] = n.Status().Self
	for index := n.log.Evicted() + 1; index <= c.highest; index++ {
		if e := c.committed[index]; e.in < n.Status().Term && !n.log.holds(Position{index, e.Term}) {
			c.fatalf("%v leads term %d without committed entry %d", h, n.Status().Term, index)
		}
	}
}

// checkPromise requires the disk to bear out a message that is leaving.
func (h *testHost) checkPromise(m Message) {
	s := h.stored
	voted := func(r ReplicaID) bool { return s.State.Term > m.Term || s.State.Term == m.Term && s.State.Vote == r }
	durable := true
	switch {
	case m.Kind == MsgVote:
		durable = voted(m.From.Replica)
	case m.Kind == MsgVoteReply && m.Granted:
		durable = voted(m.To.Replica)
	case m.Kind == MsgAccept && m.Match > max(s.Snapshot.Index, h.node.log.Evicted()):
		at := int(m.Match - s.Snapshot.Index - 1)
		durable = at < len(s.Entries) && s.Entries[at].Term == h.node.log.position(m.Match).Term
	case m.Kind == MsgAccept:
		durable = m.Match <= s.Snapshot.Index
	}
	if !durable {
		h.c.fatalf("sent before it was durable: %s", describeMessage(m))
	}
}

// valueAt returns the shard's state at a committed index: the last command.
func (c *cluster) valueAt(index uint64) string {
	for ; index > 0; index-- {
		if e := c.committed[index]; e.Kind == EntryCommands {
			return string(e.Data)
		}
	}
	return "empty"
}
