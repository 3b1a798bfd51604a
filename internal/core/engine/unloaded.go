package engine

import (
	"encoding/binary"
	"iter"
	"slices"
	"unique"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// An unloadedReplica is a packed replica, with what its worker must know of it without unpacking.
type unloadedReplica struct {
	replica.Packed
	id                      shard.ID
	term, checkpointSegment uint64
	// members is the zero value if the replica has not run since the host started.
	members memberList
	// down and up are the members, one bit for each, whose hosts have fallen silent or come
	// back since it was packed. It is told of them when it is loaded.
	down, up uint32
	// leader is a place in members, or -1.
	leader int8
	// outOfTurn is replica.LeadsOutOfTurn. balanced is set if it has tried to hand over in this term.
	leading, outOfTurn, balanced bool
	// inStep is set if it went to sleep with its leader, or as a leader with all its followers,
	// and none of those has restarted since.
	inStep bool
	// awaitsLoad is set while it is in a queue of the waker. checksLeader is set if it must
	// be woken once it is loaded, and leaderInDoubt is as in managedReplica.
	awaitsLoad, checksLeader, leaderInDoubt bool
}

func (u *unloadedReplica) lostLeader() bool { return u.leader >= 0 && u.down>>u.leader&1 != 0 }

// forgetSilence is for a replica that is in step, when a member's host is heard again. If the
// replica has yet to be told of the silence, it need not be. Otherwise a pause of one second
// would cost a million elections. A member that did act on the silence gets in touch itself.
//
// But nobody gets in touch with a replica that was removed meanwhile. The digests show that to a
// follower. A leader is left for waker.recheck to find. Then it tells the member to sleep, which
// draws any later term.
func (u *unloadedReplica) forgetSilence(place int, hasQuorum bool) {
	if u.leading {
		u.up |= 1 << place
	}
	if u.down &^= 1 << place; u.leading && hasQuorum {
		u.down = 0
	}
	u.awaitsLoad = u.awaitsLoad && (u.down != 0 || u.checksLeader)
}

// This does not compile if a shard could have more members than there are bits for.
const _ uint32 = 1<<raft.MaxMembers - 1

// A memberList is the hosts and roles of a stable configuration. Shards that have the same share it.
type memberList struct{ unique.Handle[string] }

const memberBytes = 9

func listMembers(c *raft.Config) memberList {
	b := make([]byte, 0, raft.MaxMembers*memberBytes)
	for _, m := range c.Members {
		b = append(binary.LittleEndian.AppendUint64(b, uint64(m.Host)), byte(m.Before))
	}
	return memberList{unique.Make(string(b))}
}

// config returns a configuration that has only those hosts and roles.
func (l memberList) config() *raft.Config {
	c := new(raft.Config)
	if l == (memberList{}) {
		return c
	}
	for b := range slices.Chunk([]byte(l.Value()), memberBytes) {
		role := raft.Role(b[memberBytes-1])
		c.Members = append(c.Members, raft.Member{Addr: raft.Addr{Host: shard.HostID(binary.LittleEndian.Uint64(b))}, Before: role, After: role})
	}
	return c
}

func placeOf(c *raft.Config, h shard.HostID) int {
	return slices.IndexFunc(c.Members, func(m raft.Member) bool { return m.Host == h })
}

// An unloadedTable holds a worker's unloaded replicas side by side, so that a look at a
// million takes milliseconds. A pointer into it is valid until the next removal.
type unloadedTable struct {
	places map[shard.ID]int32
	pages  []*[pageReplicas]unloadedReplica
}

const pageReplicas = 256

func (t *unloadedTable) at(place int) *unloadedReplica {
	return &t.pages[place/pageReplicas][place%pageReplicas]
}

func (t *unloadedTable) find(id shard.ID) *unloadedReplica {
	if place, ok := t.places[id]; ok {
		return t.at(int(place))
	}
	return nil
}

func (t *unloadedTable) add(u unloadedReplica) *unloadedReplica {
	place := len(t.places)
	if place == len(t.pages)*pageReplicas {
		t.pages = append(t.pages, new([pageReplicas]unloadedReplica))
	}
	t.places[u.id], *t.at(place) = int32(place), u
	return t.at(place)
}

// take removes a replica, which must be there.
func (t *unloadedTable) take(id shard.ID) unloadedReplica {
	place, last := t.places[id], t.at(len(t.places)-1)
	u := *t.at(int(place))
	t.places[last.id], *t.at(int(place)) = place, *last
	*last = unloadedReplica{}
	delete(t.places, id)
	if n := len(t.pages); len(t.places) <= (n-2)*pageReplicas {
		t.pages = slices.Delete(t.pages, n-1, n)
	}
	return u
}

func (t *unloadedTable) all() iter.Seq[*unloadedReplica] {
	return func(yield func(*unloadedReplica) bool) {
		for place := 0; place < len(t.places) && yield(t.at(place)); {
			place++
		}
	}
}

// withMember calls fn for the replicas of whose shards a host is a member, with its place among
// the members. hasQuorum says whether those that pass a test are a quorum.
func (t *unloadedTable) withMember(h shard.HostID, test func(shard.HostID) bool, fn func(u *unloadedReplica, place int, hasQuorum bool)) {
	type verdict struct {
		place     int
		hasQuorum bool
	}
	verdicts := make(map[memberList]verdict)
	for u := range t.all() {
		v, known := verdicts[u.members]
		if !known {
			c := u.members.config()
			v = verdict{placeOf(c, h), c.HasQuorum(func(m raft.Member) bool { return test(m.Host) })}
			verdicts[u.members] = v
		}
		if v.place >= 0 {
			fn(u, v.place, v.hasQuorum)
		}
	}
}
