package msgpack

import (
	"bytes"
	"reflect"
	"testing"
	"time"
)

// tangle has each form that is decoded here and not by go-msgpack.
type tangle struct {
	*Leaf
	ByKey   map[Leaf]Leaf
	ByName  map[Prefixed][]*tangle
	Flags   map[Flag]time.Time
	Pair    [2]*[]int
	Bytes   *[]byte
	Numbers *map[float64]Decimal
}

// Leaf is exported so that it can be an embedded pointer.
type Leaf struct {
	N int
	S string `codec:",omitempty"`
}

func FuzzWhatDecodesComesBackTheSame(f *testing.F) {
	inner := tangle{Leaf: &Leaf{}, Pair: [2]*[]int{new([]int(nil)), {1}}, Bytes: new([]byte(nil)), Numbers: &map[float64]Decimal{1: 2}}
	whole, err := Append(nil, &tangle{
		ByKey: map[Leaf]Leaf{{1, "a"}: {2, "b"}, {}: {}}, ByName: map[Prefixed][]*tangle{"x": {nil, &inner}},
		Flags: map[Flag]time.Time{{true}: time.Unix(1, 2), {}: {}},
	})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(whole)
	f.Add(whole[:len(whole)/2])
	f.Add([]byte("\x81\xa5ByKey\xdf\xff\xff\xff\xff"))
	f.Add([]byte("\x81\xa4Pair\x93\xc0\xc0\xc0"))
	f.Add(bytes.Repeat([]byte{codeShortList | 1}, 2*maxDepth))
	schema := SchemaOf(reflect.TypeFor[tangle]())
	f.Fuzz(func(t *testing.T, data []byte) {
		_ = schema.DecodeCommand(data, new(tangle), schema.Fields) // it must only not panic
		var first, second tangle
		if Decode(data, &first) != nil {
			return
		}
		want, err := Append(nil, &first)
		if err != nil {
			return // such as two keys that are both NaN
		}
		if err := DecodeStrict(want, &second); err != nil {
			t.Fatal(err)
		}
		if got, err := Append(nil, &second); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%x came back as %x: %v", want, got, err)
		}
	})
}
