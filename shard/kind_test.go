package shard_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"math/big"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/shard"
)

// cell holds one value. A command replaces it and returns the one before.
type cell[T any] struct{ Value T }

func (c *cell[T]) Apply(v T, _ shard.Stamp) (old T, _ error) {
	old, c.Value = c.Value, v
	return old, nil
}

func (c *cell[T]) Query(struct{}) (T, error) { return c.Value, nil }

func cellKind[T any]() shard.Kind[T, T, struct{}, T] { return shard.InMemory("cell", &cell[T]{}) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func apply(t testing.TB, m shard.StateMachine, data []byte) []byte {
	t.Helper()
	batch := []shard.Command{{Index: 1, Data: data}}
	if err := m.Apply(batch); err != nil {
		t.Fatal(err)
	}
	return batch[0].Result
}

func image(m shard.StateMachine) *bytes.Buffer {
	var b bytes.Buffer
	must(must(m.Snapshot()).WriteTo(&b))
	return &b
}

type point struct{ X, Y int }

type everything struct {
	point
	Ints               []int64
	Uints              []uint64
	Small              float32
	Large              float64
	Texts              []string
	Blobs              [][]byte
	Hash               [4]byte
	Times              []time.Time
	ByName             map[string]*point
	ByPoint            map[point]bool
	NilMap, EmptyMap   map[int]int
	NilList, EmptyList []int
	Secret             string `json:"-"`
}

func sample() everything {
	v := everything{
		point: point{1, 2}, Small: 1.5, Large: math.Pi, Hash: [4]byte{1, 2, 3, 4}, Secret: "kept",
		Blobs: [][]byte{nil, {}}, ByName: map[string]*point{"nil": nil}, ByPoint: map[point]bool{},
		EmptyMap: map[int]int{}, EmptyList: []int{},
		Times: []time.Time{{}, time.Unix(1, 0).UTC(), time.Unix(1, 1).UTC(), time.Unix(-1, 1).UTC()},
	}
	for i := range 63 {
		v.Ints, v.Uints = append(v.Ints, 1<<i, -1<<i), append(v.Uints, 2<<i)
		v.ByName[fmt.Sprint(i)], v.ByPoint[point{i, -i}] = &point{X: i}, i%2 == 0
	}
	for _, n := range []int{1, 31, 32, 256, 1 << 16} {
		v.Texts, v.Blobs = append(v.Texts, strings.Repeat("\xff", n)), append(v.Blobs, bytes.Repeat([]byte{7}, n))
	}
	v.Ints = append(v.Ints, make([]int64, 1<<16)...)
	return v
}

func TestValuesSurviveCommandsSnapshotsAndAnswers(t *testing.T) {
	kind := cellKind[everything]()
	first, second := must(kind.Open(shard.Info{})), must(kind.Open(shard.Info{}))
	data := must(kind.EncodeCommand(sample()))
	apply(t, first, data)
	clear(data) // the state must not share the command's bytes
	if err := second.Restore(image(first)); err != nil {
		t.Fatal(err)
	}
	got := must(kind.DecodeAnswer(must(second.Query(must(kind.EncodeQuery(struct{}{}))))))
	for f, want := range reflect.ValueOf(sample()).Fields() {
		if f.IsExported() && !reflect.DeepEqual(reflect.ValueOf(got).FieldByIndex(f.Index).Interface(), want.Interface()) {
			t.Errorf("%s came back changed", f.Name)
		}
	}
	if got.point != sample().point {
		t.Errorf("the embedded struct came back as %v", got.point)
	}
	for range 5 {
		if !bytes.Equal(image(first).Bytes(), image(second).Bytes()) {
			t.Fatal("equal states gave different snapshots")
		}
	}
}

func TestStoredBytesStayTheSame(t *testing.T) {
	kind := cellKind[point]()
	m := must(kind.Open(shard.Info{}))
	command := must(kind.EncodeCommand(point{1, -2}))
	got := fmt.Sprintf("%x %x %x", command, apply(t, m, command), image(m).Bytes())
	if want := "82a15801a159fe 0082a15800a15900 81a556616c756582a15801a159fe"; got != want {
		t.Errorf("the command, result and snapshot are %s, want %s", got, want)
	}
}

func TestStoredRejectionsStayTheSame(t *testing.T) {
	kind := shard.InMemory("picky", &picky{})
	got := apply(t, must(kind.Open(shard.Info{})), must(kind.EncodeCommand(true)))
	if want := "\x01\x92\xa7refused\xb2in detail: refused"; string(got) != want {
		t.Errorf("a rejection is %q, want %q", got, want)
	}
}

func TestUndecodableCommandIsAResultAndAllocatesLittle(t *testing.T) {
	kind := cellKind[everything]()
	m := must(kind.Open(shard.Info{}))
	before := image(m).String()
	for name, data := range map[string]string{
		"empty": "", "another type": "\xa1x", "cut short": "\x81\xa1X", "trailing bytes": "\x80\x80",
		"reserved byte": "\xc1", "half good": "\x82\xa1X\x01\xa1Y\xa1x",
		"huge array": "\x81\xa4Ints\xdd\x7f\xff\xff\xff", "huge map": "\x81\xa6NilMap\xdf\x7f\xff\xff\xff",
		"huge bytes": "\x81\xa5Blobs\x91\xc6\x7f\xff\xff\xff", "deep": "\x81\xa1?" + strings.Repeat("\x91", 1<<16) + "\x01",
	} {
		var start, end runtime.MemStats
		runtime.ReadMemStats(&start)
		_, err := kind.DecodeResult(apply(t, m, []byte(data)))
		runtime.ReadMemStats(&end)
		if !errors.Is(err, shard.ErrUndecodable) || errors.Is(err, shard.ErrOutcomeUnknown) || image(m).String() != before {
			t.Errorf("%s: got %v, or the state changed", name, err)
		}
		if n := end.TotalAlloc - start.TotalAlloc; n > 1<<20 {
			t.Errorf("%s: allocated %d bytes", name, n)
		}
	}
	if _, err := kind.DecodeAnswer(must(m.Query([]byte{0xdd}))); !errors.Is(err, shard.ErrUndecodable) {
		t.Errorf("a bad query gave %v", err)
	}
}

func TestLargeBytesAreNotGrownInSteps(t *testing.T) {
	kind := cellKind[[]byte]()
	m, data := must(kind.Open(shard.Info{})), must(kind.EncodeCommand(make([]byte, 8<<20)))
	var start, end runtime.MemStats
	runtime.ReadMemStats(&start)
	apply(t, m, data)
	runtime.ReadMemStats(&end)
	if n := end.TotalAlloc - start.TotalAlloc; n > 24<<20 {
		t.Errorf("decoding 8 MiB allocated %d bytes", n)
	}
}

func FuzzAnyBytesGiveOneResult(f *testing.F) {
	kind := cellKind[everything]()
	f.Add(must(kind.EncodeCommand(everything{Ints: []int64{1}, ByPoint: map[point]bool{{}: true}, Times: []time.Time{time.Unix(1, 1)}})))
	f.Fuzz(func(t *testing.T, data []byte) {
		a, b := must(kind.Open(shard.Info{})), must(kind.Open(shard.Info{}))
		if !bytes.Equal(apply(t, a, data), apply(t, b, data)) || !bytes.Equal(image(a).Bytes(), image(b).Bytes()) {
			t.Fatal("two replicas differ")
		}
		_, _ = kind.DecodeResult(data)
	})
}

func openError[T any]() error {
	_, err := cellKind[T]().Open(shard.Info{})
	return err
}

func TestTypesThatWouldLoseDataAreRefused(t *testing.T) {
	type hidden struct{ n int } //nolint:unused // its presence is the fault
	type dated struct {
		time.Time
		N int
	}
	for want, err := range map[string]error{
		"Value embeds time.Time":        openError[[]*dated](),
		"Value.n is not exported":       openError[map[string][]hidden](),
		"Value.neg is not exported":     openError[big.Int](),
		"Value.V has the type error":    openError[struct{ V error }](),
		"Value has the type func()":     openError[func()](),
		"Value has pointers for keys":   openError[map[*int]int](),
		"a query cannot be a pointer: ": openError[*point](),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

type chain struct{ Next *chain }

func TestValueThatCouldNotBeReadBackIsNotWritten(t *testing.T) {
	var deep chain
	for range 2000 {
		deep = chain{&chain{deep.Next}}
	}
	loop := new(chain)
	loop.Next = loop
	for _, c := range []chain{deep, *loop} {
		if _, err := cellKind[chain]().EncodeCommand(c); err == nil {
			t.Error("it was encoded")
		}
	}
}

func TestFieldsMayBeAddedButStateIsNeverDropped(t *testing.T) {
	type point3 struct{ X, Y, Z int }
	older, newer := must(cellKind[point]().Open(shard.Info{})), must(cellKind[point3]().Open(shard.Info{}))
	apply(t, older, must(cellKind[point3]().EncodeCommand(point3{1, 2, 3})))
	if err := newer.Restore(image(older)); err != nil {
		t.Fatal(err)
	}
	if got := must(cellKind[point3]().DecodeResult(apply(t, newer, must(cellKind[point]().EncodeCommand(point{}))))); got != (point3{1, 2, 0}) {
		t.Errorf("got %v", got)
	}
	if err := older.Restore(image(newer)); err == nil || !strings.Contains(err.Error(), "Z") {
		t.Errorf("a snapshot with an unknown field gave %v", err)
	}
}

type seeded struct{ Seen map[string]int }

func (s *seeded) Init(info shard.Info) { s.Seen[string(info.Params)]++ }

func (s *seeded) Apply(struct{}, shard.Stamp) (map[string]int, error) { return s.Seen, nil }
func (s *seeded) Query(int) (int, error)                              { return 0, nil }

func TestEachShardStartsFromItsOwnCopy(t *testing.T) {
	kind := shard.InMemory("seeded", &seeded{Seen: map[string]int{"initial": 1}})
	for _, params := range []string{"a", "b"} {
		m := must(kind.Open(shard.Info{Params: []byte(params)}))
		got := must(kind.DecodeResult(apply(t, m, must(kind.EncodeCommand(struct{}{})))))
		if !reflect.DeepEqual(got, map[string]int{"initial": 1, params: 1}) {
			t.Errorf("shard %s starts as %v", params, got)
		}
	}
}

const errRefused = shard.Rejection("refused")

// picky fails with a Rejection, or with another error.
type picky struct {
	Closed bool
}

func (*picky) Query(reject bool) (int, error) {
	if reject {
		return 0, fmt.Errorf("in detail: %w", errRefused)
	}
	return 0, io.ErrShortWrite
}
func (p *picky) Apply(reject bool, _ shard.Stamp) (int, error) { return p.Query(reject) }
func (*picky) Snapshot() (shard.Snapshot, error)               { return nil, io.EOF }
func (*picky) Restore(io.Reader) error                         { return io.EOF }
func (p *picky) Close() error                                  { p.Closed = true; return nil }

func TestOnlyRejectionsAreResultsWhereIOCanFail(t *testing.T) {
	logic := new(picky)
	custom := shard.Custom("picky", func(shard.Info) (*picky, error) { return logic, nil })
	inMemory := shard.InMemory("picky", &picky{})
	for _, kind := range []shard.Kind[bool, int, bool, int]{custom, inMemory} {
		_, err := kind.DecodeResult(apply(t, must(kind.Open(shard.Info{})), must(kind.EncodeCommand(true))))
		if !errors.Is(err, errRefused) || !errors.Is(err, shard.ErrRejected) || err.Error() != "in detail: refused" {
			t.Errorf("a rejection came back as %v", err)
		}
	}
	other := must(custom.EncodeCommand(false))
	_, err := inMemory.DecodeResult(apply(t, must(inMemory.Open(shard.Info{})), other))
	if !errors.Is(err, shard.ErrRejected) || errors.Is(err, errRefused) {
		t.Errorf("in memory, another error came back as %v", err)
	}
	m := must(custom.Open(shard.Info{}))
	if err := m.Apply([]shard.Command{{Data: other}}); !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("a fault gave %v, and must stop the replica", err)
	}
	if _, durable := m.(shard.Durable); durable || m.(io.Closer).Close() != nil || !logic.Closed {
		t.Error("a custom machine must be closed, and not be durable")
	}
}

// hoarder has staged much. Its other methods are never called.
type hoarder struct {
	shard.DurableLogic[int, int, int, int]
}

func (hoarder) Staged() int { return 1 << 30 }

func TestTypedLogicOnDiskReportsWhatItHasStaged(t *testing.T) {
	kind := shard.OnDisk("hoarder", func(shard.Info) (hoarder, error) { return hoarder{}, nil })
	if m, ok := must(kind.Open(shard.Info{})).(interface{ Staged() int }); !ok || m.Staged() != 1<<30 {
		t.Error("the host cannot see what the logic has staged")
	}
}

func TestResultOfAnotherTypeSaysThatTheCommandRan(t *testing.T) {
	for _, reply := range []string{"", "raw", "\x00\xa1x", "\x02"} {
		if _, err := cellKind[int]().DecodeResult([]byte(reply)); !errors.Is(err, shard.ErrOutcomeUnknown) {
			t.Errorf("%q gave %v", reply, err)
		}
	}
}
