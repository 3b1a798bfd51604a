package registry

import (
	"crypto/sha256"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// An Origin says how a shard came to have its ID.
type Origin uint8

// The origins. Of two chosen claims to one ID, the later in this list knows more.
const (
	// Running is a shard that is known only from a replica. It has had a leader, and is never founded again.
	Running Origin = iota + 1
	// Created is a shard that is founded from its spec.
	Created
	// Child is a shard that is split off another.
	Child
	// Removed is a shard that was removed as a whole.
	Removed
)

// A Claim says which shard an ID stands for. It holds digests, so that its size is fixed.
type Claim struct {
	// Params is zero for a Child until a replica of it has been seen.
	Kind, Params uint64
	// Voters is of the first voters as a set, and Order of their order, which gives them
	// their replica IDs. Both are zero if a Running shard has changed its members.
	Voters, Order uint64
	// Parent is set for a Child.
	Parent shard.ID
	// Imported is of the snapshot that the shard begins with, or zero if it begins empty.
	Imported uint64
	Limits   codec.Limits
	Origin   Origin
}

// ClaimOf returns the claim of a shard that is to be created.
func ClaimOf(s codec.NewShard) Claim {
	c := Claim{Origin: Created, Kind: Digest([]byte(s.Kind)), Params: Digest(s.Params), Imported: s.Imported, Limits: s.Limits}
	if len(s.Voters) > 0 {
		c.Voters, c.Order = digestHosts(slices.Sorted(slices.Values(s.Voters))), digestHosts(s.Voters)
	}
	return c
}

// Digest is never zero.
func Digest(b []byte) uint64 {
	sum := sha256.Sum256(b)
	return max(binary.BigEndian.Uint64(sum[:]), 1)
}

func digestHosts(hosts []shard.HostID) uint64 {
	b := make([]byte, 0, 128)
	for _, h := range hosts {
		b = binary.BigEndian.AppendUint64(b, uint64(h))
	}
	return Digest(b)
}

// A ballot is a round, followed by random bits that keep rivals apart.
type ballot uint64

const (
	randomBits = 40
	// chosen is above every ballot that is used.
	chosen ballot = math.MaxUint64
)

func (b ballot) next() ballot {
	return (b>>randomBits+1)<<randomBits | ballot(rand.Uint64N(1<<randomBits))
}

// A record is an acceptor's state for one ID.
type record struct {
	promised, accepted ballot
	claim              Claim
}

func decided(c Claim) record { return record{accepted: chosen, claim: c} }

// merge returns the record of an acceptor that has seen all that both have.
func (a record) merge(b record) record {
	promised := max(a.promised, b.promised)
	knowsMore := b.claim.Origin > a.claim.Origin || b.claim.Origin == a.claim.Origin && a.claim.Voters == 0
	if b.accepted > a.accepted || b.accepted == chosen && knowsMore {
		a, b = b, a
	}
	if a.claim.Origin == Child && a.claim.Params == 0 && b.accepted == chosen {
		a.claim.Params = b.claim.Params
	}
	if a.accepted != chosen {
		a.promised = promised
	}
	return a
}

// A recordTable holds an acceptor's records. The IDs that are put one after another with
// equal records share one, as shards that are created together mostly do.
type recordTable struct {
	byID map[shard.ID]*record
	last *record
}

// get returns the zero record for an ID that has none.
func (t *recordTable) get(id shard.ID) record {
	if rec := t.byID[id]; rec != nil {
		return *rec
	}
	return record{}
}

func (t *recordTable) put(id shard.ID, rec record) {
	if t.last == nil || *t.last != rec {
		t.last = new(rec)
	}
	t.byID[id] = t.last
}
