package replica

import (
	"fmt"
	"time"

	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/internal/base/inplace"
	"github.com/rafthost/raft-host/internal/base/numbering"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/results"
	"github.com/rafthost/raft-host/shard"
)

type verdict struct {
	results.Verdict
	slot results.Slot
}

func (m *Machine) apply(e *raft.Entry, callers []codec.Caller, a *Applier) error {
	meta := raft.SnapshotMeta{Position: raft.Position{Index: e.Index, Term: e.Term}, Config: m.reached.Config}
	switch e.Kind {
	case raft.EntryEmpty, raft.EntryChecksum:
	case raft.EntryConfig:
		if err := checkLevel(e.Config); err != nil {
			return err
		}
		meta.Config = e.Config
	case raft.EntryCommands:
		if err := m.applyCommands(e, callers, a); err != nil {
			return fmt.Errorf("applying entry %d: %w", e.Index, err)
		}
	default:
		return fmt.Errorf("entry %d is of kind %d, which this release does not know: upgrade this host", e.Index, e.Kind)
	}
	m.moveTo(meta)
	m.marks.due = true
	return nil
}

// checkLevel refuses a shard that has begun to use features of a later release.
func checkLevel(c *raft.Config) error {
	if c.Level > raft.FeatureLevel {
		return fmt.Errorf("entry %d raises the feature level to %d: upgrade this host", c.Index, c.Level)
	}
	return nil
}

// applyCommands runs those of an entry's commands that have not run before.
func (m *Machine) applyCommands(e *raft.Entry, callers []codec.Caller, a *Applier) error {
	decoded, unixMicro, err := codec.DecodeCommands(a.decoded[:0], e.Data)
	if err != nil {
		return err
	}
	unixMicro = m.table.Clock(unixMicro)
	versions := codec.DecodeVersions(e.Data)
	appVersion := m.table.AppVersion(versions.App)
	if link := m.link.Load(); link != untyped {
		link.InForce = versions.Fields
	}
	now := time.UnixMicro(unixMicro).UTC()
	verdicts, batch := a.verdicts[:0], a.batch[:0]
	for i := range decoded {
		v := inplace.Append(&verdicts)
		if v.Verdict, v.slot = m.table.Admit(&decoded[i], e.Index); v.Verdict == results.Run {
			c := inplace.Append(&batch)
			c.Index, c.Number, c.Time, c.Data, c.AppVersion = e.Index, numbering.Command(e.Index, len(batch)-1), now, decoded[i].Data, appVersion
		}
	}
	a.decoded, a.verdicts, a.batch = decoded, verdicts, batch
	if len(batch) > 0 {
		if err := m.state.Apply(batch); err != nil {
			return err
		}
	}

	if m.durable != nil {
		a.journal = results.AppendEntry(a.journal, e.Index, unixMicro, appVersion, len(batch))
	}
	for i := range verdicts {
		v := &verdicts[i]
		if v.Verdict == results.Run {
			m.table.Save(v.slot, batch[0].Result)
			if m.durable != nil {
				a.journal = results.AppendResult(a.journal, decoded[i].ID, batch[0].Result)
			}
			batch = batch[1:]
		}
		if len(callers) > 0 {
			reply := inplace.Append(&a.replies)
			reply.Shard, reply.Caller, reply.Index = m.info.ID, callers[i], e.Index
			v.answer(reply)
		}
	}
	m.table.Settle(e.Index)
	clear(a.decoded)
	clear(a.verdicts)
	clear(a.batch)
	return nil
}

func (v *verdict) answer(reply *codec.Reply) {
	switch v.Verdict {
	case results.Expired:
		reply.Code = codec.CodeExpired
	case results.OutOfOrder:
		reply.Code = codec.CodeOutOfOrder
	case results.Run, results.Repeat:
		reply.Data = v.slot.Result()
		limitResult(reply)
	}
}

// takeQuery answers a query, unless the machine has failed or a view will answer later.
func (m *Machine) takeQuery(q *step, caller codec.Caller, a *Applier) (later bool) {
	var token uint64
	if caller.Host == m.shared.Host {
		token = caller.Token
	}
	a.monitor.query.Store(token)
	a.monitor.enter(methodQuery)
	m.guard(func() error {
		reply := codec.Reply{Shard: m.info.ID, Caller: caller}
		switch query := q.entry.Data; {
		case q.ctx.Err() != nil:
			reply.Code = codeCallerLeft
		case !m.isLong(query):
			data, err := m.answer(query)
			reply = m.queryReply(caller, m.reached.Index, data, err)
		case m.addLongRead(longRead{q.ctx, caller, query}):
			later = true
			return nil
		default:
			reply.Code = codec.CodeBusy
		}
		a.replies = append(a.replies, reply)
		return nil
	})
	return later
}

func (m *Machine) answer(query []byte) ([]byte, error) {
	if string(query) == codec.KindQuery {
		return m.answerKindQuery(), nil
	}
	if feedfmt.IsRequest(query) {
		return m.answerFeedQuery(query)
	}
	return m.state.Query(query)
}

func limitResult(r *codec.Reply) {
	if n := len(r.Data); n > shard.MaxCommandBytes {
		r.Code = codec.CodeResultTooLarge
		r.Data = fmt.Appendf(nil, "the result is %v: %d bytes, and the limit is %d", shard.ErrTooLarge, n, shard.MaxCommandBytes)
	}
}
