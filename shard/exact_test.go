package shard_test

import (
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/shard"
)

type (
	Orders  struct{ Total int }
	Refunds struct{ Total int }
	Reset   struct{}
	Basket  struct{ Items []string }
	Ticket  int
	Dated   struct {
		time.Time
		N int
	}
	Endless struct{ *Endless }
)

func (t Ticket) MarshalBinary() ([]byte, error) { return []byte(strconv.Itoa(int(t))), nil }

func (t *Ticket) UnmarshalBinary(b []byte) error {
	n, err := strconv.Atoi(string(b))
	*t = Ticket(n)
	return err
}

func TestFieldsThatWouldBeLostAreRefusedByName(t *testing.T) {
	type both struct {
		Orders
		Refunds
	}
	type shadowed struct {
		Orders
		Total int
	}
	type tagged struct {
		A int `codec:"n"`
		B int `codec:"n"`
	}
	type twoMarshalers struct {
		time.Time
		Ticket
	}
	type partialKey struct {
		A int
		B int `codec:"-"`
	}
	for want, err := range map[string]error{
		"Value.Refunds.Total and Orders.Total": openError[both](),
		"Value.Total and Orders.Total":         openError[[]shadowed](),
		"Value.B and A":                        openError[tagged](),
		"Value.Time.wall is not exported":      openError[twoMarshalers](),
		"Value.Dated embeds time.Time":         openError[struct{ Dated }](),
		"Value embeds *time.Time":              openError[struct{ *time.Time }](),
		"Value.Reset is an embedded pointer":   openError[struct{ *Reset }](),
		"Endless is embedded more than":        openError[Endless](),
		"Value.P is a pointer to a pointer":    openError[struct{ P **int }](),
		"Value.P has pointers for keys":        openError[map[struct{ P *int }]int](),
		"Value.B is left out of a map's key":   openError[map[partialKey]int](),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

type awkward struct {
	*Basket
	Deadline *time.Time
	List     *[]int
	Table    *map[string]int
	Seats    map[Ticket]string
	Index    map[string]int `codec:",omitempty"`
}

func TestAwkwardValuesComeBackExactly(t *testing.T) {
	want := awkward{&Basket{}, new(time.Time), new([]int), new(map[string]int), map[Ticket]string{7: "a"}, map[string]int{}}
	kind := shard.InMemory("cell", &cell[awkward]{want})
	m := must(cellKind[awkward]().Open(shard.Info{}))
	if err := m.Restore(image(must(kind.Open(shard.Info{})))); err != nil {
		t.Fatal(err)
	}
	if got := must(kind.DecodeAnswer(must(m.Query(must(kind.EncodeQuery(struct{}{})))))); !reflect.DeepEqual(got, want) {
		t.Errorf("a snapshot and an answer gave %+v", got)
	}
	command := awkward{Deadline: want.Deadline, Seats: want.Seats, Index: want.Index}
	if got := must(kind.DecodeResult(apply(t, m, must(kind.EncodeCommand(command))))); !reflect.DeepEqual(got, want) {
		t.Errorf("a result gave %+v", got)
	}
	if got := must(kind.DecodeResult(apply(t, m, must(kind.EncodeCommand(awkward{}))))); !reflect.DeepEqual(got, command) {
		t.Errorf("a command gave %+v", got)
	}
	if _, err := kind.EncodeCommand(awkward{List: want.List}); err == nil || !strings.Contains(err.Error(), "List: ") {
		t.Errorf("a command with a pointer to a nil slice gave %v", err)
	}
}

func TestKeysWithOneEncodingAreNotMerged(t *testing.T) {
	noon := time.Unix(43200, 0)
	type diary struct{ ByTime map[time.Time]int }
	_, err := cellKind[diary]().EncodeCommand(diary{map[time.Time]int{noon.UTC(): 1, noon.In(time.FixedZone("east", 3600)): 2}})
	if err == nil || !strings.Contains(err.Error(), "ByTime: ") {
		t.Errorf("got %v", err)
	}
}

func TestStructsInAMapKeepTheirOwnValues(t *testing.T) {
	type seat struct {
		Row int `codec:",omitempty"`
		At  point
	}
	type account struct {
		Tags   []string
		Limits map[string]int
		Owner  *point
		Note   string `codec:",omitempty"`
	}
	want := map[seat]account{
		{Row: 1}:          {[]string{"a"}, map[string]int{"day": 1}, &point{1, 1}, "first"},
		{At: point{2, 0}}: {[]string{"b"}, map[string]int{"week": 2}, &point{2, 0}, ""},
		{At: point{0, 3}}: {},
	}
	kind := cellKind[map[seat]account]()
	first, second := must(kind.Open(shard.Info{})), must(kind.Open(shard.Info{}))
	apply(t, first, must(kind.EncodeCommand(want)))
	if err := second.Restore(image(first)); err != nil {
		t.Fatal(err)
	}
	if got := must(kind.DecodeAnswer(must(second.Query(must(kind.EncodeQuery(struct{}{})))))); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}
