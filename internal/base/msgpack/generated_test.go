package msgpack

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"
)

// Types that encode themselves: as they are, with a prefix, as text, and as nil.
type (
	Plain    string
	Prefixed string
	Decimal  int
	Flag     struct{ set bool }
)

func (p Plain) MarshalBinary() ([]byte, error)     { return []byte(p), nil }
func (p *Plain) UnmarshalBinary(b []byte) error    { *p = Plain(b); return nil }
func (p Prefixed) MarshalBinary() ([]byte, error)  { return []byte("#" + p), nil }
func (p *Prefixed) UnmarshalBinary(b []byte) error { *p = Prefixed(b[1:]); return nil }
func (d Decimal) MarshalBinary() ([]byte, error)   { return strconv.AppendInt(nil, int64(d), 10), nil }

func (d *Decimal) UnmarshalBinary(b []byte) error {
	n, err := strconv.Atoi(string(b))
	*d = Decimal(n)
	return err
}

func (f *Flag) MarshalBinary() ([]byte, error) {
	if f.set {
		return nil, nil
	}
	return []byte{0}, nil
}

func (f *Flag) UnmarshalBinary(b []byte) error { f.set = len(b) == 0; return nil }

type smallNumber uint8

var leaves = []any{
	false, 0, int8(0), int16(0), int32(0), int64(0), uint(0), uint8(0), uint16(0), uint32(0), uint64(0), uintptr(0), float32(0), 0.0,
	"", []byte(nil), [3]byte{}, smallNumber(0), time.Time{}, time.Duration(0), Plain(""), Prefixed(""), Decimal(0), Flag{},
}

type generator struct{ *rand.Rand }

func pick[T any](g generator, from ...T) T { return from[g.IntN(len(from))] }

func (g generator) anyType(depth int) reflect.Type {
	if depth == 0 {
		return reflect.TypeOf(pick(g, leaves...))
	}
	switch inner := g.anyType(g.IntN(depth)); g.IntN(6) {
	case 0:
		return reflect.SliceOf(inner)
	case 1:
		return reflect.ArrayOf(g.IntN(3), inner)
	case 2:
		key := g.anyType(pick(g, 0, 0, 0, 1))
		if !key.Comparable() {
			key = reflect.TypeFor[string]()
		}
		return reflect.MapOf(key, inner)
	case 3:
		return reflect.PointerTo(g.anyType(depth - 1))
	}
	return g.structType(depth)
}

// structType draws names and tags from a small set, so that they meet.
func (g generator) structType(depth int) reflect.Type {
	var fields []reflect.StructField
	for _, i := range g.Perm(12)[:g.IntN(4)] {
		f := reflect.StructField{Name: fmt.Sprint("F", i), Type: g.anyType(g.IntN(depth))}
		if depth > 1 && g.IntN(4) == 0 {
			f.Anonymous, f.Type = true, g.structType(depth-1)
			f.Type = pick(g, f.Type, reflect.PointerTo(f.Type))
		}
		f.Tag = reflect.StructTag(pick(g, "", "", "", `codec:",omitempty"`, `codec:",omitempty"`, fmt.Sprintf(`codec:"F%d"`, g.IntN(12))))
		fields = append(fields, f)
	}
	return reflect.StructOf(fields)
}

// fill favours the values at which encodings differ: nil, empty, zero, and the ends of widths.
func (g generator) fill(v reflect.Value) {
	if g.IntN(4) == 0 {
		return
	}
	switch number := pick[int64](g, 1, -1)<<g.IntN(64) - g.Int64N(2); {
	case v.Type() == reflect.TypeFor[time.Time]():
		v.Set(reflect.ValueOf(time.Unix(number>>pick(g, 8, 28), pick[int64](g, 0, 1, 999_999_999)).UTC()))
	case v.Type() == reflect.TypeFor[Flag]():
		v.Set(reflect.ValueOf(Flag{true}))
	case v.CanInt():
		v.SetInt(number)
	case v.CanUint():
		v.SetUint(uint64(number))
	case v.CanFloat():
		v.SetFloat(pick(g, math.Copysign(0, -1), math.Inf(1), 1.5, float64(number)))
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.Kind() == reflect.String:
		v.SetString(strings.Repeat(pick(g, "a", "\xff"), pick(g, 1, 2, 31, 32, 255, 256)))
	default:
		g.fillParts(v)
	}
}

func (g generator) fillParts(v reflect.Value) {
	made := func(t reflect.Type) reflect.Value {
		v := reflect.New(t).Elem()
		g.fill(v)
		return v
	}
	switch t, n := v.Type(), pick(g, 0, 0, 1, 1, 2, 2, 3, 16); v.Kind() {
	case reflect.Pointer:
		v.Set(made(t.Elem()).Addr())
	case reflect.Map:
		v.Set(reflect.MakeMap(t))
		for range n {
			v.SetMapIndex(made(t.Key()), made(t.Elem()))
		}
	case reflect.Struct:
		for _, field := range v.Fields() {
			g.fill(field)
		}
	case reflect.Slice:
		v.Set(reflect.MakeSlice(t, n, n))
		fallthrough
	default:
		for i := range v.Len() {
			g.fill(v.Index(i))
		}
	}
}

// dump describes a value exactly: unlike reflect.DeepEqual, it shows a zero's sign.
func dump(v reflect.Value) string {
	var parts []string
	switch k := v.Kind(); {
	case k == reflect.Pointer && !v.IsNil():
		return "&" + dump(v.Elem())
	case k == reflect.Map && !v.IsNil():
		for key, value := range v.Seq2() {
			parts = append(parts, dump(key)+":"+dump(value))
		}
		slices.Sort(parts)
	case k == reflect.Array || k == reflect.Slice && !v.IsNil():
		for i := range v.Len() {
			parts = append(parts, dump(v.Index(i)))
		}
	case k == reflect.Struct:
		for _, field := range v.Fields() {
			parts = append(parts, dump(field))
		}
	case k == reflect.Pointer || k == reflect.Map || k == reflect.Slice:
		return "nil"
	default:
		return fmt.Sprintf("%#v", v)
	}
	return "{" + strings.Join(parts, " ") + "}"
}

// Each generated type comes back exactly or is refused by a field's name. Where
// go-msgpack's encoder loses nothing, the bytes are its own: stored data has them,
// and hosts that use it must hash alike.
func TestGeneratedTypesComeBackExactlyOrAreRefused(t *testing.T) {
	namesField := regexp.MustCompile(`(\}\.|: )Value[.: ]`)
	var refused, sameBytes, lostByLibrary int
	for seed := range uint64(1500) {
		g := generator{rand.New(rand.NewPCG(seed, 0))}
		typ := reflect.StructOf([]reflect.StructField{{Name: "Value", Type: g.anyType(1 + g.IntN(4))}})
		if err := Check(typ); err != nil {
			if refused++; !namesField.MatchString(err.Error()) {
				t.Fatalf("seed %d: the refusal names no field: %v", seed, err)
			}
			continue
		}
		for range 6 {
			v := reflect.New(typ)
			g.fill(v.Elem().Field(0))
			want := dump(v)
			decoded := func(decode func([]byte, any) error, data []byte) string {
				got := reflect.New(typ)
				if err := decode(data, got.Interface()); err != nil {
					return err.Error()
				}
				return dump(got)
			}
			data, err := Append(nil, v.Interface())
			if got := decoded(DecodeStrict, data); err != nil || got != want {
				t.Fatalf("seed %d: %v\nwent in as  %s\ncame out as %s\nby way of %x: %v", seed, typ, want, got, data, err)
			}
			if command, err := AppendCommand(nil, v.Interface()); err != nil {
				if !namesField.MatchString(err.Error()) || !regexp.MustCompile("pointer to a nil|mixed up").MatchString(err.Error()) {
					t.Fatalf("seed %d: %v", seed, err)
				}
			} else if got := decoded(DecodeCommand, command); got != want {
				t.Fatalf("seed %d: the command %v\nwent in as  %s\ncame out as %s", seed, typ, want, got)
			}
			var library []byte
			if codec.NewEncoderBytes(&library, &strict.handle).Encode(v.Interface()) != nil || decoded(strict.decode, library) != want {
				lostByLibrary++
			} else if sameBytes++; !bytes.Equal(data, library) {
				t.Fatalf("seed %d: %v: %s\nis      %x\nand was %x", seed, typ, want, data, library)
			}
		}
	}
	t.Logf("%d types refused; %d values with the library's bytes, and %d that it would lose", refused, sameBytes, lostByLibrary)
	if refused == 0 || refused > 300 || sameBytes < 5000 || lostByLibrary < 200 {
		t.Error("the generator no longer covers each case")
	}
}
