package directory

import (
	"cmp"
	"maps"
	"slices"
	"sort"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/shard"
)

// The states of a record, which directory.proto describes.
const (
	Forgotten = directorypb.State_STATE_UNSPECIFIED
	Creating  = directorypb.State_STATE_CREATING
	Ready     = directorypb.State_STATE_READY
	Deleting  = directorypb.State_STATE_DELETING
	Abandoned = directorypb.State_STATE_ABANDONED
)

const (
	// FirstRecordID is the first ID that a record is given. Those of splits stay far below.
	FirstRecordID = 1_000_000_001
	// MaxBatch is how many named shards one command is about, which keeps it under a megabyte.
	MaxBatch = 1024
	// pageBytes is about the most that one answer holds of the records.
	pageBytes = 1 << 20
	// minForgotten is how many records of forgotten shards a table keeps at least. It
	// decides what the state machine holds, so it cannot change within a level.
	minForgotten = 1024
)

// A table holds the records, in the state machine and in each host's copy. No step costs
// more for there being more records, on average. A record never changes once it is put.
//
// A copy is right about every shard whose last change is not after the copy's version.
// So it can go on from any other table, whether the state machine's or a copy.
type table struct {
	version, floor, nextShard uint64

	byID   map[uint64]*directorypb.Record
	byName map[fullName]*directorypb.Record
	// unsettled are the records that are neither ready nor forgotten.
	unsettled map[uint64]*directorypb.Record
	// log is in the order of versions. It includes some records that were since replaced.
	log       []*directorypb.Record
	forgotten int
	load      map[shard.HostID]int
}

type fullName struct{ kind, name string }

func nameOf(r *directorypb.Record) fullName { return fullName{r.Kind, r.Name} }

func newTable() *table {
	return &table{
		nextShard: FirstRecordID, byID: map[uint64]*directorypb.Record{}, byName: map[fullName]*directorypb.Record{},
		unsettled: map[uint64]*directorypb.Record{}, load: map[shard.HostID]int{},
	}
}

// put adds a record that is newer than all the others.
func (t *table) put(r *directorypb.Record) {
	if old := t.byID[r.Id]; old != nil {
		t.count(old, -1)
		delete(t.unsettled, old.Id)
		if t.byName[nameOf(old)] == old {
			delete(t.byName, nameOf(old))
		}
	}
	t.count(r, +1)
	t.version, t.byID[r.Id], t.log = r.Version, r, append(t.log, r)
	if r.Name != "" && r.State != Abandoned {
		t.byName[nameOf(r)] = r
	}
	if r.State != Ready && r.State != Forgotten {
		t.unsettled[r.Id] = r
	}
	if len(t.log) > 2*len(t.byID) {
		t.log = slices.DeleteFunc(t.log, t.replaced)
	}
}

func (t *table) count(r *directorypb.Record, n int) {
	if r.State == Forgotten {
		t.forgotten += n
	}
	for _, voter := range r.Placement.GetVoters() {
		t.load[shard.HostID(voter)] += n
	}
}

func (t *table) replaced(r *directorypb.Record) bool { return t.byID[r.Id] != r }

// trim drops the oldest records of forgotten shards, once a copy that needs them would do
// better to start from nothing.
func (t *table) trim() {
	keep := max(minForgotten, (len(t.byID)-t.forgotten)/2)
	if t.forgotten <= 2*keep {
		return
	}
	t.log = slices.DeleteFunc(t.log, func(r *directorypb.Record) bool {
		if !t.replaced(r) && r.State == Forgotten && t.forgotten > keep {
			delete(t.byID, r.Id)
			t.floor, t.forgotten = max(t.floor, r.Version), t.forgotten-1
		}
		return t.replaced(r)
	})
}

func (t *table) position() *directorypb.NamesQuery {
	return &directorypb.NamesQuery{Version: t.version, Floor: t.floor}
}

// changes returns the next page for a copy, or nil if this table has nothing for it.
func (t *table) changes(q *directorypb.NamesQuery) *directorypb.Names {
	// A table from before the copy's floor may hold shards that it would never hear the end of.
	if q == nil || t.version <= q.Version || t.version < q.Floor {
		return nil
	}
	page, since := &directorypb.Names{Version: t.version, NextShard: t.nextShard}, q.Version
	if since == 0 || t.floor > max(since, q.Floor) {
		page.Whole, page.Floor, since = true, t.floor, 0
	}
	size := 0
	for _, r := range t.log[sort.Search(len(t.log), func(i int) bool { return t.log[i].Version > since }):] {
		if t.replaced(r) {
			continue
		}
		if size >= pageBytes {
			page.More, page.Version, page.NextShard = true, page.List[len(page.List)-1].Version, 0
			break
		}
		page.List, size = append(page.List, r), size+proto.Size(r)
	}
	return page
}

// whole returns the table as one page.
func (t *table) whole() *directorypb.Names {
	list := slices.DeleteFunc(slices.Clone(t.log), t.replaced)
	return &directorypb.Names{List: list, Version: t.version, Floor: t.floor, NextShard: t.nextShard, Whole: true}
}

// merge takes in a page that was asked for at this version or an earlier one.
func (t *table) merge(page *directorypb.Names) {
	if page.GetVersion() <= t.version {
		return
	}
	for _, r := range page.List {
		if r.Version > t.version {
			t.put(r)
		}
	}
	t.version, t.floor, t.nextShard = page.Version, max(t.floor, page.Floor), max(t.nextShard, page.NextShard)
}

func (t *table) unsettledByID() []*directorypb.Record {
	return slices.SortedFunc(maps.Values(t.unsettled), compareIDs)
}

func compareIDs(a, b *directorypb.Record) int { return cmp.Compare(a.Id, b.Id) }
