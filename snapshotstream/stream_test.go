package snapshotstream

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// A rig joins a sender to a receiver by pipes that a test can tamper with.
type rig struct {
	sender   *Sender
	receiver *Receiver
	handler  func([]byte, io.Reader) error
	// tamper, if set, wraps the two ends of the nth connection.
	tamper func(n int, near, far net.Conn) (net.Conn, net.Conn)
	peer   func(n int) string
	down   atomic.Bool

	dials, runs atomic.Int32
	serving     sync.WaitGroup
	got         chan outcome
}

type outcome struct {
	header, data []byte
	err          error
}

func bubble(t *testing.T, send, receive Config, test func(*testing.T, *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{sender: NewSender(send), receiver: NewReceiver(receive), got: make(chan outcome, 1000)}
		r.handler = r.collect
		r.peer = func(int) string { return "a" }
		defer r.receiver.Close()
		test(t, r)
		r.serving.Wait()
		time.Sleep(time.Hour)
		r.receiver.mu.Lock()
		defer r.receiver.mu.Unlock()
		if n := len(r.sender.slots) + len(r.receiver.slots) + len(r.receiver.transfers) + r.receiver.live; n != 0 {
			t.Errorf("%d slots or transfers were never released", n)
		}
	})
}

func (r *rig) collect(header []byte, from io.Reader) error {
	data, err := io.ReadAll(from)
	r.got <- outcome{header, data, err}
	return err
}

func (r *rig) dial(context.Context) (io.ReadWriteCloser, error) {
	if r.down.Load() {
		return nil, errors.New("network down")
	}
	n := int(r.dials.Add(1)) - 1
	near, far := net.Pipe()
	if r.tamper != nil {
		near, far = r.tamper(n, near, far)
	}
	r.serving.Go(func() {
		_ = r.receiver.Serve(far, r.peer(n), func(header []byte, from io.Reader) error {
			r.runs.Add(1)
			return r.handler(header, from)
		})
	})
	return near, nil
}

func (r *rig) open(t *testing.T) *Writer {
	t.Helper()
	w, err := r.sender.Open(t.Context(), r.dial, []byte("header"))
	if err != nil {
		t.Fatal(err)
	}
	return w
}

func (r *rig) send(ctx context.Context, data []byte) (Progress, error) {
	w, err := r.sender.Open(ctx, r.dial, []byte("header"))
	if err != nil {
		return Progress{}, err
	}
	defer w.Abort()
	if _, err = w.Write(data); err == nil {
		err = w.Close()
	}
	return w.Progress(), err
}

// deliver sends data and requires that one run of the handler got exactly that.
func (r *rig) deliver(t *testing.T, data []byte) Progress {
	t.Helper()
	before := r.runs.Load()
	p, err := r.send(t.Context(), data)
	if err != nil {
		t.Fatal(err)
	}
	got := <-r.got
	if got.err != nil || string(got.header) != "header" || !bytes.Equal(got.data, data) {
		t.Fatalf("handler got %q, %d of %d bytes, %v", got.header, len(got.data), len(data), got.err)
	}
	if runs := r.runs.Load() - before; runs != 1 || p.ReadBytes != int64(len(data)) {
		t.Fatalf("%d runs, progress %+v", runs, p)
	}
	return p
}

// A faulty connection passes each message that it writes through a filter.
type faulty struct {
	net.Conn
	filter func([]byte) []byte
}

func (f faulty) Write(p []byte) (int, error) {
	if out := f.filter(bytes.Clone(p)); out != nil {
		return f.Conn.Write(out)
	}
	return len(p), nil
}

// atByte calls fault on the message that holds the given byte, and on none other.
func atByte(c net.Conn, at int, fault func(p []byte, i int) []byte) net.Conn {
	return faulty{c, func(p []byte) []byte {
		i := at
		if at -= len(p); 0 <= i && i < len(p) {
			return fault(p, i)
		}
		return p
	}}
}

func cutAt(c net.Conn, at int) net.Conn {
	return atByte(c, at, func(p []byte, i int) []byte {
		_, _ = c.Write(p[:i])
		c.Close()
		return p
	})
}

func flipAt(c net.Conn, at int) net.Conn {
	return atByte(c, at, func(p []byte, i int) []byte {
		p[i] ^= 0x10
		return p
	})
}

func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func wantErr(t *testing.T, err, want error, text string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want %v with %q", err, want, text)
	}
}

func TestSizes(t *testing.T) {
	for _, compress := range []bool{false, true} {
		bubble(t, Config{Compress: compress}, Config{}, func(t *testing.T, r *rig) {
			for _, n := range []int{0, 1, chunkBytes - 1, chunkBytes, chunkBytes + 1, windowChunks * chunkBytes, 9 << 20} {
				r.deliver(t, noise(n))
			}
			text := bytes.Repeat([]byte("the same words again "), 50_000)
			if p := r.deliver(t, text); (p.SentBytes < int64(len(text))/10) != compress {
				t.Errorf("compress=%v: sent %d bytes for %d", compress, p.SentBytes, len(text))
			}
		})
	}
}

func TestResumeRepeatsOnlyWhatWasLost(t *testing.T) {
	data := noise(16 << 20)
	for name, fault := range map[string]func(net.Conn, int) net.Conn{
		"cut":     cutAt,
		"damaged": flipAt,
		"black hole": func(c net.Conn, at int) net.Conn {
			return faulty{c, func(p []byte) []byte {
				if at -= len(p); at < 0 {
					return nil
				}
				return p
			}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, Config{}, Config{}, func(t *testing.T, r *rig) {
				r.tamper = func(n int, near, far net.Conn) (net.Conn, net.Conn) {
					if n == 0 {
						near = fault(near, len(data)*9/10)
					}
					return near, far
				}
				if p := r.deliver(t, data); p.Resumes != 1 || p.SentBytes > int64(len(data))*111/100 {
					t.Errorf("progress %+v for %d bytes", p, len(data))
				}
			})
		})
	}
}

func TestRandomFaultsInBothDirections(t *testing.T) {
	data := noise(5 << 20)
	for seed := range uint64(20) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			bubble(t, Config{BytesPerSecond: -1, Compress: seed%2 == 0}, Config{}, func(t *testing.T, r *rig) {
				random := rand.New(rand.NewPCG(seed, 0))
				r.tamper = func(_ int, near, far net.Conn) (net.Conn, net.Conn) {
					fault := []func(net.Conn, int) net.Conn{cutAt, flipAt}[random.IntN(2)]
					if random.IntN(2) == 0 {
						return fault(near, 100+random.IntN(2<<20)), far
					}
					return near, fault(far, prefixBytes+random.IntN(20*prefixBytes))
				}
				r.deliver(t, data)
			})
		})
	}
}

func TestLostResultIsRepeatedWithoutRunningAgain(t *testing.T) {
	bubble(t, Config{}, Config{}, func(t *testing.T, r *rig) {
		r.tamper = func(n int, near, far net.Conn) (net.Conn, net.Conn) {
			return near, faulty{far, func(p []byte) []byte {
				if n == 0 && kind(p[0]) == kindDone {
					far.Close()
				}
				return p
			}}
		}
		if p := r.deliver(t, noise(100)); p.Resumes != 1 {
			t.Errorf("progress %+v", p)
		}
	})
}

func TestDigestCatchesWhatChecksumsMiss(t *testing.T) {
	bubble(t, Config{}, Config{}, func(t *testing.T, r *rig) {
		r.tamper = func(_ int, near, far net.Conn) (net.Conn, net.Conn) {
			return atByte(near, 1000, func(p []byte, i int) []byte {
				p[i]++
				return encode(nil, kindChunk, 0, p[prefixBytes:])
			}), far
		}
		data := noise(2 * chunkBytes)
		_, err := r.send(t.Context(), data)
		wantErr(t, err, ErrRejected, "digest")
		got := <-r.got
		wantErr(t, got.err, ErrCorrupt, "digest")
		if len(got.data) == len(data) {
			t.Error("a handler that stops at the last byte would have installed it")
		}
	})
}

func TestHandlerDecidesTheResult(t *testing.T) {
	bubble(t, Config{}, Config{}, func(t *testing.T, r *rig) {
		r.handler = func([]byte, io.Reader) error { return errors.New("disk full\n" + strings.Repeat("é", 5000)) }
		_, err := r.send(t.Context(), noise(8<<20))
		wantErr(t, err, ErrRejected, `disk full\n`)

		r.handler = func(_ []byte, from io.Reader) error {
			_, err := io.ReadFull(from, make([]byte, 10))
			time.Sleep(time.Minute)
			return err
		}
		_, err = r.send(t.Context(), noise(11))
		wantErr(t, err, ErrRejected, "before the end")
		start := time.Now()
		if p, err := r.send(t.Context(), noise(10)); err != nil || p.Resumes != 0 || time.Since(start) < time.Minute {
			t.Errorf("a slow install: %v, %+v after %v", err, p, time.Since(start))
		}
	})
}

func TestAbortAndCancel(t *testing.T) {
	bubble(t, Config{}, Config{}, func(t *testing.T, r *rig) {
		start := time.Now()
		w := r.open(t)
		_, _ = w.Write(noise(1 << 20))
		w.Abort()
		wantErr(t, (<-r.got).err, ErrAborted, "")
		_, err := w.Write([]byte{1})
		wantErr(t, err, ErrAborted, "")
		wantErr(t, w.Close(), ErrAborted, "")

		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		_, err = r.send(ctx, noise(8<<20))
		wantErr(t, err, context.DeadlineExceeded, "")
		wantErr(t, (<-r.got).err, ErrAborted, "deadline")
		if waited := time.Since(start); waited >= farewellLimit {
			t.Errorf("took %v", waited)
		}
	})
}

func TestDeadPeerTimesOutOnBothSides(t *testing.T) {
	bubble(t, Config{}, Config{}, func(t *testing.T, r *rig) {
		r.tamper = func(_ int, near, far net.Conn) (net.Conn, net.Conn) {
			mute := func(p []byte) []byte {
				if r.down.Load() {
					return nil
				}
				return p
			}
			return faulty{near, mute}, faulty{far, mute}
		}
		w := r.open(t)
		r.down.Store(true)
		start := time.Now()
		wantErr(t, w.Close(), ErrTimeout, "network down")
		wantErr(t, (<-r.got).err, ErrTimeout, "did not resume")
		if waited := time.Since(start); waited > 21*time.Second {
			t.Errorf("took %v", waited)
		}

		start = time.Now()
		if _, err := r.send(t.Context(), nil); err == nil || time.Since(start) != 0 {
			t.Errorf("a failed first dial gave %v after %v", err, time.Since(start))
		}
	})
}

func TestF20StalledHandlerBoundsTheWriterThenTimesOut(t *testing.T) {
	bubble(t, Config{StallTimeout: time.Minute}, Config{}, func(t *testing.T, r *rig) {
		r.handler = func(header []byte, from io.Reader) error {
			time.Sleep(2 * time.Minute)
			return r.collect(header, from)
		}
		p, err := r.send(t.Context(), noise(16<<20))
		wantErr(t, err, ErrTimeout, "no progress")
		if p.WrittenBytes != windowChunks*chunkBytes || p.Resumes != 0 {
			t.Errorf("progress %+v", p)
		}
		wantErr(t, (<-r.got).err, ErrAborted, "no progress")
	})
}

func TestStalledWriterTimesOutAtTheReceiver(t *testing.T) {
	bubble(t, Config{}, Config{StallTimeout: time.Minute}, func(t *testing.T, r *rig) {
		w := r.open(t)
		wantErr(t, (<-r.got).err, ErrTimeout, "no progress")
		synctest.Wait()
		wantErr(t, w.Close(), ErrRejected, "no progress")
	})
}

func TestOnlyTheSamePeerResumes(t *testing.T) {
	bubble(t, Config{}, Config{}, func(t *testing.T, r *rig) {
		r.peer = func(n int) string { return fmt.Sprint(n) }
		r.tamper = func(_ int, near, far net.Conn) (net.Conn, net.Conn) { return cutAt(near, 1000), far }
		_, err := r.send(t.Context(), noise(1<<20))
		wantErr(t, err, ErrRejected, "no such transfer")
	})
}

func TestLimitsCoverAllTransfersOfEitherSide(t *testing.T) {
	limited, free := Config{BytesPerSecond: 1 << 20, Concurrency: 2}, Config{BytesPerSecond: -1, Concurrency: 100}
	for _, sides := range [][2]Config{{limited, free}, {free, limited}} {
		bubble(t, sides[0], sides[1], func(t *testing.T, r *rig) {
			var mu sync.Mutex
			var running, most int
			count := func(delta int) {
				mu.Lock()
				defer mu.Unlock()
				running += delta
				most = max(most, running)
			}
			r.handler = func(header []byte, from io.Reader) error {
				count(1)
				defer count(-1)
				return r.collect(header, from)
			}
			start := time.Now()
			var senders sync.WaitGroup
			for range 10 {
				senders.Go(func() {
					if _, err := r.send(t.Context(), noise(1<<20)); err != nil {
						t.Error(err)
					}
				})
			}
			senders.Wait()
			if took := time.Since(start); most != 2 || took < 9800*time.Millisecond || took > 10*time.Second {
				t.Errorf("10 MiB took %v, %d at once", took, most)
			}
		})
	}
}

func TestSlotsAndHeaderLimit(t *testing.T) {
	bubble(t, Config{Concurrency: 1}, Config{}, func(t *testing.T, r *rig) {
		first, err := r.sender.Open(t.Context(), r.dial, nil)
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = r.sender.Open(ctx, r.dial, nil)
		wantErr(t, err, context.DeadlineExceeded, "")
		first.Abort()
		wantErr(t, (<-r.got).err, ErrAborted, "")
		if _, err := r.sender.Open(t.Context(), r.dial, make([]byte, MaxHeaderBytes+1)); err == nil {
			t.Error("an oversized header was accepted")
		}
		r.deliver(t, nil)
	})
}

func TestReceiverBoundsItsQueueAndCloses(t *testing.T) {
	bubble(t, Config{Concurrency: 1000}, Config{Concurrency: 1}, func(t *testing.T, r *rig) {
		w := r.open(t)
		defer w.Abort()
		var waiting sync.WaitGroup
		for range maxWaiting {
			waiting.Go(func() {
				_, err := r.send(t.Context(), nil)
				if !errors.Is(err, ErrRejected) {
					t.Errorf("a waiting transfer ended with %v", err)
				}
			})
		}
		synctest.Wait()
		_, err := r.send(t.Context(), nil)
		wantErr(t, err, ErrRejected, "already waiting")
		r.receiver.Close()
		wantErr(t, (<-r.got).err, ErrClosed, "")
		waiting.Wait()
		if runs := r.runs.Load(); runs != 1 {
			t.Errorf("%d handlers ran", runs)
		}
	})
}
