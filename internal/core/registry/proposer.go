package registry

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// An UndecidedError says that the context ended before the hosts agreed on an ID.
type UndecidedError struct {
	Shard shard.ID
	// Silent are the hosts that did not answer the last attempt.
	Silent []shard.HostID
	Cause  error
}

func (e *UndecidedError) Error() string {
	return fmt.Sprintf("too few hosts have agreed on the ID of shard %d, and hosts %v do not answer: %v", e.Shard, e.Silent, e.Cause)
}

// Unwrap returns the cause.
func (e *UndecidedError) Unwrap() error { return e.Cause }

// Register proposes claims, and returns the one that is chosen for each ID, which may be
// another's. An ID that any live host knows to be taken needs no majority.
func (r *Registry) Register(ctx context.Context, claims map[shard.ID]Claim) (map[shard.ID]Claim, error) {
	outcome := make(map[shard.ID]Claim, len(claims))
	for ids := range slices.Chunk(slices.Sorted(maps.Keys(claims)), idsPerRequest) {
		p := proposal{registry: r, claims: claims, outcome: outcome, left: ids}
		if err := p.run(ctx); err != nil {
			return nil, err
		}
	}
	return outcome, nil
}

// Look returns the chosen claims that the live hosts know of, and proposes nothing.
func (r *Registry) Look(ctx context.Context, ids []shard.ID) map[shard.ID]Claim {
	outcome := make(map[shard.ID]Claim)
	for ids := range slices.Chunk(slices.Clone(ids), idsPerRequest) {
		p := proposal{registry: r, outcome: outcome, left: ids}
		p.look(ctx)
	}
	return outcome
}

// A proposal is the proposer's side of Paxos for some IDs.
type proposal struct {
	registry        *Registry
	claims, outcome map[shard.ID]Claim
	left            []shard.ID // not yet known to be chosen
	highest         ballot     // of all that were seen
	last            replies
}

func (p *proposal) run(ctx context.Context) error {
	r, ids := p.registry, slices.Clone(p.left)
	var answered replies
	for attempt := 0; len(p.left) > 0; attempt++ {
		// Only the first attempt goes without a look, so that waiting for hosts writes nothing.
		began := time.Now()
		if p.last == nil || p.look(ctx) {
			p.attempt(ctx)
		} else if len(p.left) > 0 && len(p.last) == len(r.config.Hosts()) {
			_ = r.Update(ctx) // if it fails, the next look shows that
		}
		if len(p.left) == 0 {
			break
		}
		if ctx.Err() == nil || answered == nil {
			answered = p.last
		}
		limit := backoff.Delay(attempt, r.config.Timeout/256, r.config.Timeout/2)
		// A rival needs as long as this host did, to get through undisturbed.
		if err := pause(ctx, limit+min(4*time.Since(began), 4*r.config.Timeout)); err != nil {
			silent := slices.DeleteFunc(r.config.Hosts(), func(h shard.HostID) bool { return answered[h] != nil })
			return &UndecidedError{p.left[0], silent, err}
		}
	}
	p.announce(ctx, ids)
	return nil
}

// look reports whether some IDs are left, and a majority is there to decide them.
func (p *proposal) look(ctx context.Context) bool {
	p.ask(ctx, &wire.RegistryRequest{Step: stepLook, Shards: sets.Convert[uint64](p.left)})
	voters, majority := p.last.quorum()
	return len(p.left) > 0 && len(voters) >= majority
}

func (p *proposal) attempt(ctx context.Context) {
	b := p.highest.next()
	p.highest = b
	seen := p.ask(ctx, &wire.RegistryRequest{Step: stepPrepare, Ballot: uint64(b), Shards: sets.Convert[uint64](p.left)})
	accept := &wire.RegistryRequest{Step: stepAccept, Ballot: uint64(b)}
	proposed := make(map[shard.ID]Claim, len(p.left))
	for _, id := range p.granted(func(rec record) bool { return rec.promised > b }) {
		// A claim that some host has accepted may have been chosen, so it takes the place of this one's.
		if proposed[id] = p.claims[id]; seen[id].accepted != 0 {
			proposed[id] = seen[id].claim
		}
		if seen[id].accepted < b {
			accept.Registrations = append(accept.Registrations, recordToWire(id, record{claim: proposed[id]}))
		} else {
			delete(proposed, id) // a rival is ahead
		}
	}
	if len(proposed) == 0 {
		return
	}
	p.ask(ctx, accept)
	for _, id := range p.granted(func(record) bool { return true }) {
		if c, ok := proposed[id]; ok {
			p.outcome[id] = c
		}
	}
	p.dropChosen()
}

// ask runs one round. It takes note of the chosen claims, and returns all that the replies show.
func (p *proposal) ask(ctx context.Context, q *wire.RegistryRequest) map[shard.ID]record {
	p.last = p.registry.askLive(ctx, q)
	seen := make(map[shard.ID]record)
	for _, reply := range p.last {
		for _, w := range reply.GetRegistrations() {
			id, rec := recordFromWire(w)
			seen[id], p.highest = seen[id].merge(rec), max(p.highest, rec.promised)
		}
	}
	for id, rec := range seen {
		if rec.accepted == chosen {
			p.outcome[id] = rec.claim
		}
	}
	p.dropChosen()
	return seen
}

func (p *proposal) dropChosen() {
	p.left = slices.DeleteFunc(p.left, func(id shard.ID) bool { _, ok := p.outcome[id]; return ok })
}

// granted returns the IDs that are left and to which a majority said yes in the last round.
func (p *proposal) granted(refuses func(record) bool) []shard.ID {
	voters, majority := p.last.quorum()
	refusals := make(map[shard.ID]int)
	for _, h := range voters {
		for _, w := range p.last[h].GetRegistrations() {
			if id, rec := recordFromWire(w); refuses(rec) {
				refusals[id]++
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(p.left), func(id shard.ID) bool { return len(voters)-refusals[id] < majority })
}

// announce tells the live hosts what was chosen, so that they need no majority to know it.
func (p *proposal) announce(ctx context.Context, ids []shard.ID) {
	q := &wire.RegistryRequest{Step: stepMerge}
	for _, id := range ids {
		// A host that did not answer may know more of a shard than its replicas tell.
		if c := p.outcome[id]; c.Origin != Running {
			q.Registrations = append(q.Registrations, recordToWire(id, decided(c)))
		}
	}
	if len(q.GetRegistrations()) > 0 {
		p.registry.askLive(ctx, q)
	}
}
