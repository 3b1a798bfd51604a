package registry

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// The steps that a request can ask for. The first four are about some IDs, and the
// rest change the acceptors.
const (
	stepLook uint32 = iota + 1
	stepPrepare
	stepAccept
	stepMerge
	stepSeal
	stepList
	stepOpen
	stepResume
)

var errOvertaken = errors.New("another change of the acceptors has begun")

// Serve answers another host's request, or this one's. After an error the request may be repeated.
func (r *Registry) Serve(ctx context.Context, request []byte) ([]byte, error) {
	var q wire.RegistryRequest
	err := proto.Unmarshal(request, &q)
	var held map[shard.ID]Claim
	switch step := q.GetStep(); {
	case err != nil:
	case step == stepSeal:
		held, err = r.config.AllHeld(ctx)
	case len(q.GetShards()) > 0:
		held, err = r.config.Held(ctx, sets.Convert[shard.ID](q.GetShards()))
	}
	if err != nil {
		return nil, err
	}
	reply, err := r.step(&q, held, r.config.Hosts())
	if err == nil {
		err = r.store.sync()
	}
	if err != nil {
		return nil, err
	}
	return proto.Marshal(reply)
}

func (r *Registry) step(q *wire.RegistryRequest, held map[shard.ID]Claim, hosts []shard.HostID) (reply *wire.RegistryReply, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	reply = &wire.RegistryReply{Hosts: sets.Convert[uint64](hosts)}
	switch b := ballot(q.GetBallot()); q.GetStep() {
	case stepLook, stepPrepare:
		reply.Registrations = r.prepare(b, q.GetShards(), held)
	case stepAccept:
		reply.Registrations = r.accept(b, q.GetRegistrations())
	case stepMerge:
		for _, w := range q.GetRegistrations() {
			id, rec := recordFromWire(w)
			r.set(id, r.records.get(id).merge(rec))
		}
	case stepSeal:
		err = r.seal(b, sets.Convert[shard.HostID](q.GetHosts()), hosts, held)
	case stepList, stepOpen, stepResume:
		reply.Registrations, err = r.continueChange(q)
	default:
		err = fmt.Errorf("step %d is unknown to this release", q.GetStep())
	}
	reply.Acceptors, reply.Size = acceptorsToWire(r.acceptors), uint64(len(r.records.byID))
	return reply, err
}

// prepare promises to accept nothing below a ballot, which is zero for a mere look. It
// returns the records that hold a claim or a higher promise.
func (r *Registry) prepare(b ballot, ids []uint64, held map[shard.ID]Claim) (notable []*wire.Registration) {
	for _, id := range sets.Convert[shard.ID](ids) {
		rec := r.records.get(id)
		if c, ok := held[id]; ok {
			rec = rec.merge(decided(c))
		}
		if r.acceptors.open() && rec.accepted != chosen && rec.promised < b {
			rec.promised = b
			r.set(id, rec)
		}
		if rec.accepted != 0 || rec.promised > b {
			notable = append(notable, recordToWire(id, rec))
		}
	}
	return notable
}

// accept returns the records of the IDs for which it did not accept the claim.
func (r *Registry) accept(b ballot, proposals []*wire.Registration) (refused []*wire.Registration) {
	for _, w := range proposals {
		id, proposed := recordFromWire(w)
		if rec := r.records.get(id); r.acceptors.open() && rec.accepted != chosen && rec.promised <= b {
			r.set(id, record{b, b, proposed.claim})
		} else {
			refused = append(refused, recordToWire(id, rec))
		}
	}
	return refused
}

// seal stops this host from promising and accepting, and registers the shards that it holds.
func (r *Registry) seal(b ballot, wanted, known []shard.HostID, held map[shard.ID]Claim) error {
	a := r.acceptors
	switch {
	case !slices.Equal(wanted, known):
		return errors.New("the hosts differ on who belongs to the cluster")
	case b <= a.sealed:
		return errOvertaken
	case a.open():
		r.resumable = b
	}
	r.steps++
	a.sealed = b
	r.setAcceptors(a)
	for id, c := range held {
		r.set(id, r.records.get(id).merge(decided(c)))
	}
	return nil
}

func (r *Registry) continueChange(q *wire.RegistryRequest) (list []*wire.Registration, err error) {
	a, b := r.acceptors, ballot(q.GetBallot())
	if b != a.sealed {
		return nil, errOvertaken
	}
	r.steps++
	switch step := q.GetStep(); {
	case step == stepList:
		for id, rec := range r.records.byID {
			// The multiplication spreads IDs that count up in any stride.
			if uint64(id)*0x9e3779b97f4a7c15>>32%max(q.GetParts(), 1) == q.GetPart() {
				list = append(list, recordToWire(id, *rec))
			}
		}
	case step == stepOpen:
		r.setAcceptors(acceptors{b, b, sets.Convert[shard.HostID](q.GetHosts())})
	case b == r.resumable:
		a.sealed = a.ballot
		r.setAcceptors(a)
	}
	return list, nil
}
