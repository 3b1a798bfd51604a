package raft

import "testing"

// These cases need an order of messages that no script's leader would send.

// loneFollower returns E, level at entry 2 of term 2, and a way to hand it a
// message from the leader of a term.
func loneFollower(t *testing.T) (*cluster, func(leader string, m Message)) {
	c := newCluster(t.Fatalf)
	c.run("start ABCDE")
	c.run("isolate E")
	return c, func(leader string, m Message) {
		m.From, m.To = c.named(leader)[0].node.Status().Self, c.named("E")[0].node.Status().Self
		c.deliver(m)
	}
}

func TestF27SameEntryWrittenAgainWaitsForItsThirdWrite(t *testing.T) {
	c, from := loneFollower(t)
	c.run("stall E")
	c.run("recount")
	x, y := []Entry{{Index: 3, Term: 2}}, []Entry{{Index: 3, Term: 3}}
	from("A", Message{Kind: MsgAppend, Term: 2, Prev: Position{2, 2}, Entries: x})
	from("B", Message{Kind: MsgAppend, Term: 3, Prev: Position{2, 2}, Entries: y})
	from("C", Message{Kind: MsgAppend, Term: 4, Prev: Position{2, 2}, Entries: x, Commit: 3})
	e := c.named("E")[0]
	for write := 1; write <= 3; write++ {
		if e.node.log.Appliable() != 2 || e.sent["accept"] != 0 {
			t.Fatalf("before write %d: appliable %d, %d acknowledgements", write, e.node.log.Appliable(), e.sent["accept"])
		}
		c.run("sync E")
	}
	if e.node.log.Appliable() != 3 || e.sent["accept"] != 1 {
		t.Fatalf("after the third write: appliable %d, %d acknowledgements", e.node.log.Appliable(), e.sent["accept"])
	}
}

func TestF17SnapshotKeepsAMatchingSuffix(t *testing.T) {
	c, from := loneFollower(t)
	c.run("propose A x times=3")
	a := c.named("A")[0].node
	from("A", Message{Kind: MsgAppend, Term: 2, Prev: Position{2, 2}, Entries: a.log.Entries(2, 5)})
	cut := a.log.MetaAt(4)
	from("A", Message{Kind: MsgSnapshot, Term: 2, SnapshotMeta: &cut})
	c.run("expect E commit=4 last=5 installs=0")
}
