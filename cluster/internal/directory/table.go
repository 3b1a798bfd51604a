package directory

import (
	"cmp"
	"hash/maphash"
	"iter"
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
// more for there being more records, on average. It keeps each in about a hundred bytes,
// and makes a new Record for whoever asks.
//
// A copy is right about every shard whose last change is not after the copy's version.
// So it can go on from any other table, whether the state machine's or a copy.
type table struct {
	version, floor, nextShard uint64

	// log is in the order of versions. It includes some entries that were since replaced.
	log []entry
	// ids leads to each shard's latest entry, and names to the latest that took each name.
	ids, names index
	// templates are those of the latest entries, by their encoding.
	templates map[string]*directorypb.Record
	// unsettled are the shards that are neither ready nor forgotten.
	unsettled map[uint64]bool
	// shards counts the entries that are not replaced. Of those, named hold a name.
	shards, named, forgotten int
	load                     map[shard.HostID]int
}

// An entry is a record, as what is its own and a template for the rest.
type entry struct {
	id, version, placementVersion uint64
	name                          string
	// template is shared and never changes. It is nil once the entry is replaced.
	template *directorypb.Record
}

func (e *entry) holdsName() bool {
	return e.template != nil && e.name != "" && e.template.State != Abandoned
}

// record returns nil for a nil entry.
func (e *entry) record() *directorypb.Record {
	if e == nil {
		return nil
	}
	r := proto.CloneOf(e.template)
	if r.Id, r.Version, r.Name = e.id, e.version, e.name; r.Placement != nil {
		r.Placement.Version = e.placementVersion
	}
	return r
}

func newTable() *table {
	t := &table{nextShard: FirstRecordID, unsettled: map[uint64]bool{}, load: map[shard.HostID]int{}}
	t.compact()
	return t
}

func (t *table) idSlot(id uint64) *int32 {
	return t.ids.slot(maphash.Comparable(indexSeed, id), func(place int32) bool { return t.log[place].id == id })
}

// nameSlot passes over the entries that have given the name up.
func (t *table) nameSlot(kind, name string) *int32 {
	return t.names.slot(maphash.String(indexSeed, name), func(place int32) bool {
		e := &t.log[place]
		return e.name == name && e.holdsName() && e.template.Kind == kind
	})
}

func (t *table) entryAt(slot *int32) *entry {
	if *slot == freeSlot || t.log[*slot].template == nil {
		return nil
	}
	return &t.log[*slot]
}

// byID returns a shard's record, or nil.
func (t *table) byID(id uint64) *directorypb.Record { return t.entryAt(t.idSlot(id)).record() }

// byName returns the record that holds a name, or nil.
func (t *table) byName(kind, name string) *directorypb.Record {
	return t.entryAt(t.nameSlot(kind, name)).record()
}

// put adds a record that is newer than all the others.
func (t *table) put(r *directorypb.Record) {
	if len(t.log) == cap(t.log) {
		t.compact()
	}
	if old := t.entryAt(t.idSlot(r.Id)); old != nil {
		t.drop(old)
	}
	t.version, t.log = r.Version, append(t.log, entry{r.Id, r.Version, r.Placement.GetVersion(), r.Name, t.templateOf(r)})
	t.enter(len(t.log) - 1)
	t.count(&t.log[len(t.log)-1], +1)
	if r.State != Ready && r.State != Forgotten {
		t.unsettled[r.Id] = true
	}
}

func (t *table) templateOf(r *directorypb.Record) *directorypb.Record {
	template := proto.CloneOf(r)
	if template.Id, template.Version, template.Name = 0, 0, ""; template.Placement != nil {
		template.Placement.Version = 0
	}
	encoded, _ := proto.Marshal(template) // The record came in a message, so it encodes.
	if known := t.templates[string(encoded)]; known != nil {
		return known
	}
	t.templates[string(encoded)] = template
	return template
}

// enter has the indexes lead to an entry.
func (t *table) enter(place int) {
	e := &t.log[place]
	*t.idSlot(e.id) = int32(place)
	if e.holdsName() {
		*t.nameSlot(e.template.Kind, e.name) = int32(place)
	}
}

func (t *table) drop(e *entry) {
	t.count(e, -1)
	delete(t.unsettled, e.id)
	e.name, e.template = "", nil
}

func (t *table) count(e *entry, n int) {
	t.shards += n
	if e.holdsName() {
		t.named += n
	}
	if e.template.State == Forgotten {
		t.forgotten += n
	}
	for _, voter := range e.template.Placement.GetVoters() {
		t.load[shard.HostID(voter)] += n
	}
}

// compact takes the replaced entries out of the log, and makes room for a quarter more than are left.
func (t *table) compact() {
	const leastRoom = 64
	log := make([]entry, 0, t.shards+t.shards/4+leastRoom)
	for _, e := range t.log {
		if e.template != nil {
			log = append(log, e)
		}
	}
	t.log, t.ids, t.names, t.templates = log, newIndex(cap(log)), newIndex(cap(log)), map[string]*directorypb.Record{}
	for place := range log {
		t.enter(place)
	}
}

// trim drops the oldest records of forgotten shards, once a copy that needs them would do
// better to start from nothing.
func (t *table) trim() {
	keep := max(minForgotten, (t.shards-t.forgotten)/2)
	if t.forgotten <= 2*keep {
		return
	}
	for i := 0; t.forgotten > keep; i++ {
		if e := &t.log[i]; e.template != nil && e.template.State == Forgotten {
			t.floor = max(t.floor, e.version)
			t.drop(e)
		}
	}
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
	for r := range records(t.log[sort.Search(len(t.log), func(i int) bool { return t.log[i].version > since }):]) {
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
	return t.wholeLater()()
}

// wholeLater quickly takes the table as it is, and returns a function that makes the page from that.
func (t *table) wholeLater() func() *directorypb.Names {
	log, page := slices.Clone(t.log), &directorypb.Names{Version: t.version, Floor: t.floor, NextShard: t.nextShard, Whole: true}
	return func() *directorypb.Names {
		page.List = slices.Collect(records(log))
		return page
	}
}

// records yields those of the entries that are not replaced.
func records(log []entry) iter.Seq[*directorypb.Record] {
	return func(yield func(*directorypb.Record) bool) {
		for i := range log {
			if log[i].template != nil && !yield(log[i].record()) {
				return
			}
		}
	}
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

func (t *table) unsettledByID() (list []*directorypb.Record) {
	for _, id := range slices.Sorted(maps.Keys(t.unsettled)) {
		list = append(list, t.byID(id))
	}
	return list
}

func compareIDs(a, b *directorypb.Record) int { return cmp.Compare(a.Id, b.Id) }
