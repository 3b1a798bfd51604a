package kv

import (
	"hash/maphash"
	"math/rand/v2"
	"sync/atomic"
)

// An entryCache remembers keys that have the index entry of a small value. A put reads
// nothing, so without it every overwrite would have to write that entry again.
//
// It keeps 64 bits of a hash in a bucket that a second hash chooses, both with secret
// seeds. So it takes a new key for a known one with a chance of 2^-61, whatever the keys.
// All replicas share it, but each key is added and removed by one alone, so a race
// between them can only forget a key.
type entryCache struct {
	bucketSeed, hashSeed maphash.Seed
	buckets              []cacheBucket
}

// A cacheBucket fills a processor's cache line. Zero marks a free place.
type cacheBucket [8]atomic.Uint64

func newEntryCache(bytes int64) *entryCache {
	const bucketBytes = 64
	return &entryCache{maphash.MakeSeed(), maphash.MakeSeed(), make([]cacheBucket, max(bytes/bucketBytes, 1))}
}

func (c *entryCache) locate(salt uint64, key []byte) (*cacheBucket, uint64) {
	return &c.buckets[maphash.Bytes(c.bucketSeed, key)%uint64(len(c.buckets))], max(maphash.Bytes(c.hashSeed, key)^salt, 1)
}

func (b *cacheBucket) find(hash uint64) *atomic.Uint64 {
	for i := range b {
		if b[i].Load() == hash {
			return &b[i]
		}
	}
	return nil
}

func (c *entryCache) has(salt uint64, key []byte) bool {
	bucket, hash := c.locate(salt, key)
	return bucket.find(hash) != nil
}

// add never stores a key twice, so that remove need find only one.
func (c *entryCache) add(salt uint64, key []byte) {
	bucket, hash := c.locate(salt, key)
	if bucket.find(hash) != nil {
		return
	}
	place := bucket.find(0)
	if place == nil {
		place = &bucket[rand.N(len(bucket))]
	}
	place.Store(hash)
}

func (c *entryCache) remove(salt uint64, key []byte) {
	bucket, hash := c.locate(salt, key)
	if place := bucket.find(hash); place != nil {
		place.Store(0)
	}
}
