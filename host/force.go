package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	forceCall = "host/force"
	// forceLevel is the level from which a shard can be forced.
	forceLevel = 2
	// silentTimeouts is how many election timeouts a host gets to show that it is not lost.
	silentTimeouts = 3
)

// ForceOptions are for [Shard.Force].
type ForceOptions struct {
	// AcceptDataLoss must be set for anything to change.
	AcceptDataLoss bool
	// Lost are hosts that are gone for good, besides the shard's own members.
	Lost []shard.HostID
}

// A ForcePlan says what [Shard.Force] does.
type ForcePlan struct {
	// Survivor has the most complete log that is left, and all of that log takes effect.
	Survivor shard.HostID
	// Last is the end of that log, after which any write is lost. The entries after
	// Commit take effect although their callers may have seen an error.
	Last, Commit uint64
	// Voters and Learners are the shard's members afterwards.
	Voters, Learners []shard.HostID
	// Expelled are the hosts that do not answer. They can never rejoin the cluster.
	Expelled []shard.HostID
	// Deleted are the live hosts whose replicas are deleted, because those have failed or
	// are no longer members.
	Deleted []shard.HostID
}

// Force is the last resort for a shard whose quorum is gone for good, and may lose
// acknowledged writes. It makes the surviving replicas the shard's only members, and
// returns once they have a leader. Give the shard more with [Shard.Change]; package cluster
// does so by itself. Without AcceptDataLoss, Force changes nothing and returns its plan
// with a [shard.ErrDataLoss].
//
// So that the lost replicas cannot come back as a second group, Force first expels their
// hosts from the cluster, as [Host.Expel] does. Any other host that is down might hold a
// newer replica, so Force refuses unless it is named as lost too. It also refuses a shard
// that still has a quorum. Both refusals are a [shard.ErrInvalidChange].
//
// The indexes and the numbers of lost commands are given out again, and so is any version or
// fencing token that was made from them. Terms are not.
//
// After a [shard.ErrOutcomeUnknown], call it again. It needs level 2.
func (s Shard) Force(ctx context.Context, o ForceOptions) (ForcePlan, error) {
	if err := s.checkHosts(ctx, o.Lost...); err != nil {
		return ForcePlan{}, err
	}
	if s.host.Level() < forceLevel {
		return ForcePlan{}, fmt.Errorf("forcing a shard needs level %d: %w", forceLevel, shard.ErrNeedsUpgrade)
	}
	f := &forcing{Shard: s, surveys: map[shard.HostID]raft.Survey{}, heardBy: map[shard.HostID]shard.HostID{}}
	err := f.survey(ctx)
	if err == nil {
		err = f.decide(o.Lost)
	}
	if err != nil {
		return ForcePlan{}, s.host.withNames(fmt.Errorf("cannot force shard %d: %w", s.id, err))
	}
	if !o.AcceptDataLoss {
		return f.describe(), fmt.Errorf("shard %d: %w", s.id, shard.ErrDataLoss)
	}
	s.host.config.Logger.Warn("forcing a shard, which may lose acknowledged writes", "shard", s.id,
		"survivor", s.host.nameOf(f.plan.Survivor), "expelled", s.host.nameMissing(f.silent, nil))
	if err := f.run(ctx); err != nil {
		return f.describe(), s.host.withNames(fmt.Errorf("%w: forcing shard %d has begun: %w", shard.ErrOutcomeUnknown, s.id, err))
	}
	return f.describe(), nil
}

// A forcing is one call of Force.
type forcing struct {
	Shard
	surveys map[shard.HostID]raft.Survey
	// heardBy has, for each host that any surveyed host hears from, one that does.
	heardBy map[shard.HostID]shard.HostID
	silent  []shard.HostID
	plan    raft.ForcePlan
}

func (f *forcing) ask(ctx context.Context, at shard.HostID, q codec.ForceRequest) (codec.ForceReply, error) {
	q.Shard = f.id
	encoded, err := f.host.callUntilAnswered(ctx, at, forceCall, codec.EncodeForceRequest(q))
	if err != nil {
		return codec.ForceReply{}, err
	}
	reply, err := codec.DecodeForceReply(encoded)
	if err == nil && reply.Refusal != "" {
		err = errors.New(reply.Refusal)
	}
	return reply, err
}

// survey asks every host. If some are silent it gives them time, and then asks all again,
// so that the answers are fresh.
func (f *forcing) survey(ctx context.Context) error {
	h := f.host
	var mu sync.Mutex
	ask := func(ctx context.Context, at shard.HostID) error {
		reply, err := f.ask(ctx, at, codec.ForceRequest{})
		if err != nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		f.surveys[at] = reply.Survey
		for _, id := range reply.Live {
			f.heardBy[id] = at
		}
		return nil
	}
	for _, patience := range []time.Duration{silentTimeouts * h.config.ElectionTimeout, 0} {
		clear(f.surveys)
		clear(f.heardBy)
		began := time.Now()
		if _, err := h.onHosts(ctx, h.belonging, ask, func(done map[shard.HostID]bool) bool {
			return len(done) >= len(h.belonging()) || time.Since(began) >= patience
		}); err != nil {
			return err
		}
		if f.silent = slices.DeleteFunc(h.belonging(), f.answered); len(f.silent) == 0 {
			break
		}
	}
	return nil
}

func (f *forcing) answered(id shard.HostID) bool {
	_, ok := f.surveys[id]
	return ok
}

func (f *forcing) decide(lost []shard.HostID) (err error) {
	for _, s := range f.surveys {
		if s.Deleted == math.MaxUint64 {
			return fmt.Errorf("%w: it was removed", shard.ErrNotFound)
		}
	}
	switch f.plan, err = raft.PlanForce(f.surveys, engine.TermGap); {
	case errors.Is(err, raft.ErrNoSurvivor):
		return fmt.Errorf("%w: %w", shard.ErrNotFound, err)
	case err != nil:
		return fmt.Errorf("%w: %w", shard.ErrInvalidChange, err)
	}
	roster := f.host.roster()
	for id, by := range f.heardBy {
		if belongs, known := roster[id]; !f.answered(id) && (belongs || !known) {
			return fmt.Errorf("%w: host %v is not lost, since host %v hears from it", shard.ErrInvalidChange, id, by)
		}
	}
	if i := slices.IndexFunc(lost, f.answered); i >= 0 {
		return fmt.Errorf("%w: host %v is named as lost, but it answers", shard.ErrInvalidChange, lost[i])
	}
	for _, id := range f.silent {
		if _, member := f.surveys[f.plan.Survivor].Config.On(id); !member && !slices.Contains(lost, id) {
			return fmt.Errorf("%w: host %v is down and may hold a newer replica: bring it back, or name it as lost", shard.ErrInvalidChange, id)
		}
	}
	return nil
}

func (f *forcing) describe() ForcePlan {
	s, members := f.surveys[f.plan.Survivor], f.plan.Config.Membership(0)
	return ForcePlan{
		Survivor: f.plan.Survivor, Last: s.Last.Index, Commit: s.Commit,
		Voters: members.Voters, Learners: members.Learners, Expelled: f.silent, Deleted: f.plan.Deleted,
	}
}

// run touches the survivor last, once every other host has durably shut the old group out.
func (f *forcing) run(ctx context.Context) error {
	h, hosts := f.host, slices.Collect(maps.Keys(f.surveys))
	// Hosts that were expelled before are named too, since the news may not have spread.
	var expel []shard.HostID
	for id, belongs := range h.roster() {
		if !belongs || slices.Contains(f.silent, id) {
			expel = append(expel, id)
		}
	}
	shutOut := func(ctx context.Context, at shard.HostID) error {
		q := codec.ForceRequest{Expel: expel, Term: f.plan.Term}
		if slices.Contains(f.plan.Deleted, at) {
			q.Surveyed = new(f.surveys[at])
		}
		_, err := f.ask(ctx, at, q)
		return err
	}
	done, err := h.onHosts(ctx, func() []shard.HostID { return hosts }, shutOut, func(map[shard.HostID]bool) bool { return true })
	if err != nil {
		return err
	} else if missing := h.nameMissing(hosts, done); missing != "" {
		return fmt.Errorf("hosts %s have stopped answering", missing)
	}
	q := codec.ForceRequest{Surveyed: new(f.surveys[f.plan.Survivor]), Config: f.plan.Config, Term: f.plan.Term}
	if _, err := f.ask(ctx, f.plan.Survivor, q); err != nil {
		return fmt.Errorf("host %v: %w", f.plan.Survivor, err)
	}
	f.Hint(f.plan.Survivor)
	_, err = f.do(ctx, codec.OpReadIndex, nil, nil)
	return err
}

func (h *Host) serveForce(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	q, err := codec.DecodeForceRequest(request)
	roster := h.roster()
	for _, id := range q.Expel {
		if err == nil && roster[id] {
			err = h.Expel(id)
		}
	}
	var survey raft.Survey
	refusal, err := h.serve(ctx, err, func(done func(error)) {
		h.engine.Force(q, func(s raft.Survey, err error) { survey = s; done(err) })
	})
	if err != nil {
		return nil, err
	}
	live := slices.DeleteFunc(h.belonging(), func(id shard.HostID) bool { return !h.engine.Live(id) })
	return codec.EncodeForceReply(codec.ForceReply{Survey: survey, Live: live, Refusal: string(refusal)}), nil
}
