package redis

import (
	"bytes"
	"strings"

	"github.com/rafthost/raft-host/internal/daemon/rights"
	"github.com/rafthost/raft-host/kv/ops"
)

const (
	// maxMultiBytes bounds what a connection has watched and queued, with
	// argumentBytes for the memory around each argument.
	maxMultiBytes = 32 << 20
	argumentBytes = 128

	errMultiTooLarge replyError = "ERR not executed: the transaction is too large"
)

// multi is a connection's transaction, from the first WATCH or MULTI to its end.
type multi struct {
	open bool
	// aborted is set when a command could not be queued, and watchFailed when a key
	// could not be watched.
	aborted, watchFailed bool
	// moved has the slots of redirected WATCHes. Clients follow those and leave the
	// connection to its next user, so they fail only a transaction on the same slot,
	// or on several.
	moved  map[int]bool
	guards []ops.Guard
	plan
	parts []part
	// slots has each slot that was seen, and severalSlots for a command that has more than one.
	slots map[int]bool
	bytes int
}

// A part is a queued command.
type part struct {
	ops   int
	reply reply
}

var queued = constant(func(w *writer) { w.status("QUEUED") })

func (m *multi) touch(slot int) {
	if slot == noSlot {
		return
	}
	if m.slots == nil {
		m.slots = map[int]bool{}
	}
	m.slots[slot] = true
}

// slot returns the one slot of all the keys, or else noSlot or severalSlots.
func (m *multi) slot() int {
	for slot := range m.slots {
		if len(m.slots) == 1 {
			return slot
		}
		return severalSlots
	}
	return noSlot
}

// missedWatch reports whether the transaction may have been meant to be guarded by a WATCH that was redirected.
func (m *multi) missedWatch() bool {
	slot := m.slot()
	return m.moved[slot] || slot == severalSlots && len(m.moved) > 0
}

// hold returns a copy of args that lasts until the transaction ends.
func (c *conn) hold(args [][]byte) ([][]byte, error) {
	size := heldSize(args)
	switch total := c.multi.bytes + size; {
	case total > maxMultiBytes:
		return nil, errMultiTooLarge
	case total > minInputBytes && c.Admission.Memory.Exceeded():
		return nil, errOverBudget
	}
	c.multi.bytes += size
	c.Admission.Memory.Add(size)
	held := make([][]byte, len(args))
	for i, arg := range args {
		held[i] = bytes.Clone(arg)
	}
	return held, nil
}

// release gives back early what hold returned.
func (c *conn) release(args [][]byte) {
	size := heldSize(args)
	c.multi.bytes -= size
	c.Admission.Memory.Add(-size)
}

func heldSize(args [][]byte) (size int) {
	for _, arg := range args {
		size += len(arg) + argumentBytes
	}
	return size
}

func (c *conn) endMulti() multi {
	m := c.multi
	c.Admission.Memory.Add(-m.bytes)
	c.multi = multi{}
	return m
}

// abortMulti notes that a command was refused outright, and returns the reply.
func (c *conn) abortMulti(cmd *command, err error) error {
	c.multi.aborted = c.multi.open
	if cmd != nil && cmd.name == "exec" {
		c.endMulti()
		return replyError("EXECABORT Transaction discarded because of: " + strings.TrimPrefix(err.Error(), "ERR "))
	}
	return err
}

func (c *conn) begin([][]byte) error {
	if c.multi.open {
		return replyError("ERR MULTI calls can not be nested")
	}
	c.multi.open = true
	c.enqueue(step{reply: okay})
	return nil
}

func (c *conn) queue(cmd *command, slot int, args [][]byte) error {
	if cmd.plan == nil {
		return c.abortMulti(cmd, replyError("ERR raft-host does not support '"+cmd.name+"' inside MULTI"))
	}
	if c.multi.aborted { // it will never run
		c.enqueue(step{reply: queued})
		return nil
	}
	args, err := c.hold(args)
	if err != nil {
		return c.abortMulti(cmd, err)
	}
	m := &c.multi
	before := len(m.ops)
	r, err := cmd.plan(&m.plan, args)
	if err != nil { // as in Redis, this fails alone, and only at EXEC
		r = constant(func(w *writer) { w.fail(err) })
	}
	m.parts = append(m.parts, part{len(m.ops) - before, r})
	m.touch(slot)
	c.enqueue(step{reply: queued})
	return nil
}

func (c *conn) exec([][]byte) error {
	if !c.multi.open {
		return replyError("ERR EXEC without MULTI")
	}
	txn := ops.Txn{Guards: c.multi.guards, Ops: c.multi.ops, Partial: true}
	noRedirect := c.noRedirect(txn.Writes())
	m := c.endMulti()
	// The token's rights may have changed since the commands were queued.
	switch err := noPermission("exec", rights.Txn(c.caller, &txn)); {
	case err != nil:
		return err
	case c.checkSlots(m.slot()) != nil:
		return errCrossSlot
	case m.aborted:
		return replyError("EXECABORT Transaction discarded because of previous errors.")
	case m.watchFailed || m.missedWatch():
		return ops.ErrGuard
	}
	st := step{txn: txn, slot: m.slot(), noRedirect: noRedirect, reply: reply{nested: true, write: func(w *writer, results []ops.Result, now int64) {
		w.array(len(m.parts))
		for _, p := range m.parts {
			c.answer(p.reply, results[:p.ops], now)
			results = results[p.ops:]
		}
	}}}
	c.enqueue(st)
	return nil
}

func (c *conn) discard([][]byte) error {
	if !c.multi.open {
		return replyError("ERR DISCARD without MULTI")
	}
	c.endMulti()
	c.enqueue(step{reply: okay})
	return nil
}

func (c *conn) unwatch(args [][]byte) error {
	if c.multi.open {
		return c.queue(&command{plan: func(*plan, [][]byte) (reply, error) { return okay, nil }}, noSlot, args)
	}
	c.endMulti()
	c.enqueue(step{reply: okay})
	return nil
}

// watch fails safe: a client that pipelines does not see an error until it has
// sent EXEC, which must then not run unguarded.
func (c *conn) watch(args [][]byte) error {
	if c.multi.open {
		return replyError("ERR WATCH inside MULTI is not allowed")
	}
	m := &c.multi
	hadFailed, noRedirect := m.watchFailed, c.noRedirect(false)
	m.watchFailed = true
	keys, err := c.hold(args[1:])
	if err != nil {
		return err
	}
	st := step{slot: manyKeys.slot(args), noRedirect: noRedirect}
	for _, key := range keys {
		st.txn.Ops = append(st.txn.Ops, ops.Op{Kind: ops.Watch, Key: key})
	}
	st.onMoved = func() {
		if m.moved == nil {
			m.moved = map[int]bool{}
		}
		m.watchFailed, m.moved[st.slot] = hadFailed, true
		c.release(keys)
	}
	st.reply.write = func(w *writer, results []ops.Result, _ int64) {
		for i, key := range keys {
			m.guards = append(m.guards, ops.Guard{Key: key, Test: ops.Unchanged, N: uint64(results[i].N)})
		}
		m.watchFailed = hadFailed
		m.touch(st.slot)
		w.ok()
	}
	c.enqueue(st)
	c.runBatch()
	return nil
}

// noRedirect reports whether a command is served here wherever its leader is. A client
// that is redirected while it watches keys would run its transaction unguarded.
func (c *conn) noRedirect(writes bool) bool { return len(c.multi.guards) > 0 || c.readOnly && !writes }
