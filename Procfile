release: sluiceway migrate
worker: sluiceway worker
beat: sluiceway beat
flower: sluiceway flower
