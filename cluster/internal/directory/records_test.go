package directory

import (
	"fmt"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
)

func named(name string) []*directorypb.Record {
	return []*directorypb.Record{{Kind: "room", Name: name, Placement: &directorypb.Placement{Voters: []uint64{1}}}}
}

func (d *machine) step(id uint64, from, to directorypb.State) {
	d.transition(&directorypb.Transition{Shards: []uint64{id}, From: from, To: to})
	d.names.trim()
}

func (d *machine) create(name string) uint64 {
	id := d.reserve(&directorypb.Reservation{List: named(name), Limit: 1 << 20}).List[0].Id
	d.step(id, Creating, Ready)
	return id
}

func (d *machine) remove(name string) {
	d.step(d.delete(&directorypb.Records{List: named(name)}).List[0].Id, Deleting, Forgotten)
}

func TestALateStepOfACreationChangesNothing(t *testing.T) {
	d := founded(1, 1, 1)
	deleted := d.reserve(&directorypb.Reservation{List: named("hall"), Limit: 9}).List[0].Id
	d.delete(&directorypb.Records{List: named("hall")})
	inUse := d.create("hall")
	want := proto.CloneOf(d.names.whole())
	d.step(deleted, Creating, Ready)
	d.step(inUse, Creating, Abandoned)
	d.step(inUse, Creating, Forgotten)
	if got := d.names.whole(); !proto.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestARestoreBeginsOnlyIfEveryShardInItsWayWasChecked(t *testing.T) {
	d := founded(1, 1, 1)
	room := d.create("hall")
	begin := func(checked ...uint64) bool {
		d.restore(&directorypb.RestoreStep{Restore: &directorypb.Restore{Digest: []byte{1}, Spaces: []string{"k"}}, Empty: checked})
		return Restoring(d.state)
	}
	if begin(1) || begin(room) || d.names.byID(room).State != Ready {
		t.Fatal("a restore began over a shard that it had not checked")
	}
	if !begin(room, 1) || d.names.byID(room).State != Deleting {
		t.Errorf("the restore is %v, and the room %v", d.state.Restore, d.names.byID(room))
	}
}

func TestOnlyARestoreCreatesOrDeletesWhileItLasts(t *testing.T) {
	d := founded(1, 1, 1)
	reserves := func(name string, maker uint64) bool {
		list := named(name)
		list[0].Maker = maker
		return len(d.reserve(&directorypb.Reservation{List: list, Limit: 9}).List) == 1
	}
	d.restore(&directorypb.RestoreStep{Restore: &directorypb.Restore{Digest: []byte{1}}})
	if reserves("hall", 0) || !reserves("hall", 1) {
		t.Fatal("the name did not go to the restore")
	}
	d.delete(&directorypb.Records{List: named("hall")})
	if r := d.names.byID(FirstRecordID); r.State != Creating {
		t.Errorf("a deletion during the restore left %v", r)
	}
	d.restore(&directorypb.RestoreStep{Restore: &directorypb.Restore{Digest: []byte{1}, Finished: true}})
	if reserves("attic", 1) || !reserves("attic", 0) {
		t.Error("the name went to a restore that had ended")
	}
}

// follow brings a copy up to a table as a client does, and returns it with the number of pages.
func follow(t *testing.T, held, source *table) (_ *table, pages int) {
	t.Helper()
	for more := true; more; pages++ {
		page := source.changes(held.position())
		if page.GetWhole() {
			held = newTable()
		}
		held.merge(page)
		more = page.GetMore()
	}
	inUse := func(t *table) []*directorypb.Record {
		return slices.DeleteFunc(t.whole().List, func(r *directorypb.Record) bool { return r.State == Forgotten })
	}
	if got, want := inUse(held), inUse(source); !slices.EqualFunc(got, want, func(a, b *directorypb.Record) bool { return proto.Equal(a, b) }) || held.named != source.named {
		t.Fatalf("the copy has %d records and %d names, want %d and %d", len(got), held.named, len(want), source.named)
	}
	return held, pages
}

func TestACopyGetsEveryPageAndThenOnlyChanges(t *testing.T) {
	d := founded(1, 1, 1)
	for i := range 3 * pageBytes / 255 {
		d.create(fmt.Sprintf("%0255d", i))
	}
	held, pages := follow(t, newTable(), d.names)
	if pages < 3 {
		t.Errorf("the names came in %d pages", pages)
	}
	d.create("hall")
	if page := d.names.changes(held.position()); page.Whole || len(page.List) != 1 {
		t.Errorf("one new name is sent as %d records", len(page.List))
	}
}

func TestACopyDropsANameWhoseDeletionIsNoLongerKept(t *testing.T) {
	d := founded(1, 1, 1)
	d.create("stays")
	id := d.create("goes")
	held, _ := follow(t, newTable(), d.names)
	d.remove("goes")
	for d.names.byID(id) != nil {
		d.create("brief")
		d.remove("brief")
	}
	follow(t, held, d.names)
}
